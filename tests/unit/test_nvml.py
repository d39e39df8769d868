"""Throttle reasons, from a stand-in for NVML on a host whose first GPU is another job's and is overheating."""

import sys
import time
from types import SimpleNamespace

import pytest

from otel_llm_inference.capture.worker import gpu
from otel_llm_inference.journal import events
from otel_llm_inference.reporter.probes.nvml import Throttling
from support.folding import ENGINE
from support.paced import Paced

POWER_CAP, TEMPERATURE = 0x4, 0x20


class NotFound(Exception):
    pass


@pytest.fixture(params=["Event", "Throttle"])
def gpus(request, monkeypatch):
    found = [SimpleNamespace(index=at, reasons=TEMPERATURE if at == 0 else POWER_CAP, clock=1700) for at in range(3)]
    by_uuid = {"GPU-theirs": found[0], "GPU-whole": found[1], "MIG-part": SimpleNamespace(parent=found[2])}

    def find(uuid):
        if uuid not in by_uuid:
            raise NotFound
        return by_uuid[uuid]

    nvml = SimpleNamespace(nvmlInit=list, nvmlShutdown=list, NVMLError=NotFound, NVML_CLOCK_SM=1)
    nvml.nvmlDeviceGetHandleByUUID, nvml.nvmlDeviceGetIndex = find, lambda it: it.index
    nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle = lambda it: it.parent
    nvml.nvmlDeviceGetClockInfo = lambda it, _: it.clock
    setattr(nvml, f"nvmlDeviceGetCurrentClocks{request.param}Reasons", lambda it: it.reasons)
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    return found


@pytest.mark.parametrize(
    ("index", "reasons", "clock", "said"),
    [
        (1, POWER_CAP, 1650, {}),
        (1, POWER_CAP, 900, {0: ["GPU 1: power cap, at 900 MHz in place of 1700"]}),
        (2, POWER_CAP | TEMPERATURE, 1650, {1: ["GPU 2: temperature"]}),
    ],
)
def test_only_what_is_unusual_on_the_engines_own_gpus_is_named(gpus, index, reasons, clock, said):
    throttling, ours = Throttling(), {0: "whole", 1: "part", 2: "gone"}
    for is_slow in False, True:
        throttling.ask({*ours.values()}, is_slow)
        throttling._thread.join()
        gpus[index].reasons, gpus[index].clock = reasons, clock
    assert throttling.since(0, ours) == said
    assert throttling.since(time.monotonic_ns() + 1, ours) == {}


@pytest.mark.parametrize(("throttled", "rank"), [(["b"], 1), (["a", "b"], None), ([], None)])
def test_a_rank_is_named_if_its_gpu_alone_is_throttled(throttled, rank):
    engine, throttling = Paced(), Throttling()
    throttling._answers = {uuid: (2**62, [f"GPU {uuid}: temperature"]) for uuid in throttled}
    engine.exporter._probe = SimpleNamespace(throttling=throttling, read=list, read_past=id, sample_slow_engines=id)
    engine.feed(events.GpuSeen(ENGINE, 0, "a"), events.GpuSeen(ENGINE, 1, "b"))
    engine.exporter.launch.engines[ENGINE].scheduler.ranks[1] = 2
    engine.join("only")
    for steps, seconds in (40, 0.02), (10, 0.1), (10, 0.02):
        engine.run(steps, seconds)
    span = engine.result().span("slowdown")
    assert (span["slowdown.cause"], span.get("rank")) == ("device", rank)
    assert span.get("slowdown.throttle_reasons", []) == [f"GPU {uuid}: temperature" for uuid in throttled]


@pytest.mark.parametrize("is_initialized", [True, False])
def test_a_worker_tells_its_gpu_only_once_it_has_one(monkeypatch, is_initialized):
    cuda = SimpleNamespace(is_initialized=lambda: is_initialized, current_device=lambda: 1)
    cuda.get_device_properties = [SimpleNamespace(uuid="first"), SimpleNamespace(uuid="second")].__getitem__
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(gpu.launch, "describe", (told := []).append)
    gpu.describe(ENGINE, 3)
    assert told == [events.GpuSeen(ENGINE, 3, "second")] * is_initialized
