"""Slowdowns of a worker in a process of its own, for which the scheduler only waits."""

import time

import pytest

from support import slowing
from support.vllm_server import Server

pytestmark = pytest.mark.engine
FAULTS = [("device", 12, 150), ("host", 12, 150), ("holding the GIL", 12, 150), ("holding the GIL", 1, 1500)]


@pytest.fixture(scope="module")
def slowdowns(tmp_path_factory):
    folder, times = tmp_path_factory.mktemp("worker"), {}
    options = {"step_ms": 40, "is_async": True, "orders": str(folder)}
    with Server(folder, options, "--distributed-executor-backend", "mp") as server:
        with slowing.mixed_load(server):
            time.sleep(4)
            for fault in FAULTS:
                began = time.time_ns()
                slowing.in_worker(server, *fault)
                times[fault] = began, time.time_ns()
                time.sleep(1.5)
        server.stop()
        spans = server.finish(server.process.returncode).telemetry.spans("slowdown")
    return {
        fault: max((it for it in spans if it.start < end and start < it.end), key=lambda it: it.seconds)
        for fault, (start, end) in times.items()
    }


def test_the_device_is_blamed_only_when_it_was_slow(slowdowns):
    assert [fault for fault, span in slowdowns.items() if span["slowdown.cause"] == "device"] == FAULTS[:1]


def test_the_line_named_is_the_workers(slowdowns):
    span = slowdowns["host", 12, 150]
    if span["slowdown.cause"] != "cpu_contention":  # as it really is, with more busy processes than cores
        assert (span["slowdown.cause"], span["code.function.name"]) == ("host", "spin")
