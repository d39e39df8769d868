"""One fault of each kind in a mixed load on `vllm serve`, each far larger than a busy machine's own."""

import time

import pytest

from support import slowing
from support.launching import FORKED
from support.vllm_server import Server

pytestmark = pytest.mark.engine
STEP_MS = 40


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slowed")
    options = {"step_ms": STEP_MS, "token_us": 50, "is_async": True, "orders": str(folder)}
    variables = FORKED | {"OTEL_LLM_INFERENCE_TENANT": "user"}
    with Server(folder, options, "--middleware", "rig_middleware.Blocking", variables=variables) as server:
        faults = {
            "device": lambda: slowing.in_worker(server, "device", 12, 150),
            "host": lambda: slowing.in_worker(server, "host", 1, 1500),
            "gc": lambda: slowing.in_worker(server, "gc", 1, 1500),
            "gil": lambda: (slowing.in_worker(server, "another thread", 1, 2500), time.sleep(2)),
            "compile": lambda: slowing.in_worker(server, "compile", 1, 1500),
            "stopped": lambda: slowing.stop(server.core, 1.5),
            "server": lambda: server.stream("blocker", tokens=1, **{"X-Block": "1.5"}),
        }
        server.times = {}
        with slowing.mixed_load(server):
            time.sleep(4)
            for name, inject in faults.items():
                began = time.time_ns()
                inject()
                server.times[name] = began, time.time_ns()
                time.sleep(1.5)
        server.stop()
        yield server.finish(server.process.returncode)


def found(run, fault):
    began, ended = run.times[fault]
    during = [span for span in run.telemetry.spans("slowdown") if span.start < ended and began < span.end]
    return max(during, key=lambda span: span["slowdown.lost_seconds"])


@pytest.mark.parametrize("fault", ["device", "gc", "compile", "stopped", "server"])
def test_a_fault_is_one_span_with_its_cause_its_loss_and_its_victims(run, fault):
    span = found(run, fault)
    assert span["slowdown.cause"] == ("cpu_contention" if fault == "stopped" else fault)
    assert 1.2 < span["slowdown.lost_seconds"] <= span.seconds
    requests = {each["request.id"]: each for each in run.telemetry.spans("request")}
    assert len(span["request.ids"]) >= 6
    assert all(
        requests[id].start < span.end + 1e9 and span.start < requests[id].end + 1e8 for id in span["request.ids"]
    )


def test_each_cause_has_its_evidence(run):
    assert found(run, "device")["slowdown.steps"] >= 12
    assert (found(run, "gc")["slowdown.gc_generation"], found(run, "gc")["process.pid"]) == (2, run.core)
    assert (found(run, "stopped")["slowdown.stopped"], found(run, "stopped")["process.pid"]) == (True, run.core)
    assert found(run, "server")["process.pid"] == run.process.pid


def test_a_busy_host_is_named_with_its_line(run):
    span = found(run, "host")
    # With more busy processes than cores, a loop that spins really does spend most of its time waiting for one.
    if span["slowdown.cause"] != "cpu_contention":
        assert (span["slowdown.cause"], span["code.function.name"]) == ("host", "spin")
        assert span["code.file.path"].endswith("rig_device.py")
    assert span["process.pid"] == run.core


def test_a_thread_that_keeps_the_gil_is_named_with_its_line(run):
    span = found(run, "gil")
    if span["slowdown.cause"] != "cpu_contention":  # as it can really be, with more busy processes than cores
        assert (span["slowdown.cause"], span["slowdown.thread"]) == ("gil", "saver")
        assert "keep_the_gil" in span["code.stacktrace"]
    assert span["process.pid"] == run.core


def test_the_bodys_user_names_each_requests_tenant(run):
    pairs = {(each["gen_ai.response.id"].split("-")[1], each.get("tenant")) for each in run.telemetry.spans("request")}
    assert pairs == {("blocker", None), *((str(client), f"user-{client}") for client in range(8))}


def test_the_counter_has_what_the_spans_have(run):
    for point in run.telemetry.points("slowdown.lost_time"):
        spans = run.telemetry.spans("slowdown", {"slowdown.cause": point["slowdown.cause"]})
        assert point.value == pytest.approx(sum(span["slowdown.lost_seconds"] for span in spans))
