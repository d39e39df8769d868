"""Why NVIDIA's GPUs are running below their clocks, where NVML's bindings are installed."""

import os
import threading
import time
from contextlib import suppress
from importlib import import_module

_REASONS = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "temperature", 0x40: "overheating", 0x80: "power brake"}
ASK_EVERY_NS = 1_000_000_000


class Throttling:
    """NVML's last answer. It is asked on a thread, since a driver in trouble does not answer."""

    def __init__(self) -> None:
        self._answer: tuple[int, list[str]] = (0, [])
        self._thread: threading.Thread | None = None

    def ask(self) -> None:
        is_due = time.monotonic_ns() - self._answer[0] >= ASK_EVERY_NS
        if is_due and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._read, name="otel-llm-inference nvml", daemon=True)
            self._thread.start()

    def since(self, start: int) -> list[str]:
        asked, reasons = self._answer
        return reasons if asked >= start else []

    def _read(self) -> None:
        asked, reasons = time.monotonic_ns(), []
        with suppress(Exception):  # there are no bindings, or no driver
            nvml = import_module("pynvml")
            nvml.nvmlInit()
            visible = [int(each) for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each.isdecimal()]
            for index in visible or range(nvml.nvmlDeviceGetCount()):
                active = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(nvml.nvmlDeviceGetHandleByIndex(index))
                reasons += [f"GPU {index}: {words}" for bit, words in _REASONS.items() if active & bit]
        self._answer = asked, reasons
