"""Why an engine's own GPUs are running below their clocks, where NVML's bindings are installed."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib import import_module
from statistics import median
from typing import Any

_REASONS = {0x8: "hardware slowdown", 0x20: "temperature", 0x40: "overheating", 0x80: "power brake"}
_POWER_CAP, _IDLE = 0x4, 0x1
CAPPED_CLOCK = 0.85  # of the usual one. A busy GPU is often at its power cap, so that alone explains nothing
ASK_EVERY_NS, LEARN_EVERY_NS = 1_000_000_000, 20_000_000_000
KEPT_CLOCKS = 15


class Throttling:
    """NVML's last answers, by each GPU's UUID. It is asked on a thread, since a driver in trouble does not answer."""

    def __init__(self) -> None:
        self._answers: dict[str, tuple[int, list[str]]] = {}
        self._usual_clocks: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=KEPT_CLOCKS))
        self._due = {True: 0, False: 0}  # by whether the engines are slow
        self._thread: threading.Thread | None = None

    def ask(self, uuids: Collection[str], is_slow: bool) -> None:
        """The GPUs of engines that are not slow show what their clocks usually are under load."""
        now = time.monotonic_ns()
        if uuids and now >= self._due[is_slow] and not (self._thread and self._thread.is_alive()):
            self._due[is_slow] = now + (ASK_EVERY_NS if is_slow else LEARN_EVERY_NS)
            name = "otel-llm-inference nvml"
            self._thread = threading.Thread(target=self._read, args=(uuids, is_slow, now), name=name, daemon=True)
            self._thread.start()

    def since(self, start: int, gpus: Mapping[int, str]) -> dict[int, list[str]]:
        """The reasons of each rank whose GPU has been found throttled since then."""
        answers = ((rank, *self._answers.get(uuid, (0, []))) for rank, uuid in sorted(gpus.items()))
        return {rank: reasons for rank, asked, reasons in answers if reasons and asked >= start}

    def _read(self, uuids: Collection[str], is_slow: bool, asked: int) -> None:
        with suppress(Exception):  # there are no bindings, or no driver
            nvml = import_module("pynvml")
            nvml.nvmlInit()
            try:
                for uuid in uuids:
                    with suppress(nvml.NVMLError):
                        self._read_gpu(nvml, uuid, is_slow, asked)
            finally:
                nvml.nvmlShutdown()

    def _read_gpu(self, nvml: Any, uuid: str, is_slow: bool, asked: int) -> None:
        gpu, usual = _find(nvml, uuid), self._usual_clocks[uuid]
        active, clock = _active_reasons(nvml, gpu), nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM)
        if not is_slow:
            if not active & _IDLE:
                usual.append(clock)
            return
        reasons = [words for bit, words in _REASONS.items() if active & bit]
        if active & _POWER_CAP and usual and clock < CAPPED_CLOCK * median(usual):
            reasons.append(f"power cap, at {clock} MHz in place of {median(usual):.0f}")
        if reasons:
            self._answers[uuid] = asked, [f"GPU {nvml.nvmlDeviceGetIndex(gpu)}: {words}" for words in reasons]


def _find(nvml: Any, uuid: str) -> Any:
    """A MIG instance runs at the clocks of the GPU that it is part of."""
    try:
        return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except nvml.NVMLError:
        return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}"))


def _active_reasons(nvml: Any, gpu: Any) -> int:
    """Older bindings and drivers have only the second name, and CUDA 14's only the first."""
    try:
        return int(nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu))
    except (AttributeError, nvml.NVMLError):
        return int(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu))
