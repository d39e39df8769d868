"""AsyncLLM with a spawned core and vLLM's own tracing on, up to the engine's death."""

import pytest

from harness.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("async")
    command = ["python", PROGRAMS / "vllm_async.py", folder]
    return Launch(folder, command, "vllm", {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}, protocol="grpc").finish()


def request(run, name):
    return run.telemetry.span("request", {"gen_ai.response.id": name})


def test_a_spawned_core_joins_the_startup_trace(run):
    root = run.telemetry.span("startup")
    assert root in run.telemetry.ancestors(run.telemetry.span("model.load"))
    assert len({span["process.pid"] for span in run.telemetry.spans("imports")}) == 2
    assert all(root in run.telemetry.ancestors(span) for span in [run.telemetry.span("Worker init")])


def test_requests_join_their_callers(run):
    assert request(run, "in-span").parent_id == run.telemetry.span("caller").id
    assert (request(run, "by-header").trace_id, request(run, "by-header").parent_id) == ("ab" * 16, "cd" * 8)


def test_vllms_own_request_spans_still_arrive(run):
    assert "ab" * 16 in {span.trace_id for span in run.telemetry.spans("llm_request")}


def test_the_fatal_step_and_its_requests_are_errors(run):
    assert run.result == ["EngineDeadError"] * 3
    step = run.telemetry.spans("step", {"error.type": "FloatingPointError"})[0]
    assert len(step["request.ids"]) == 3
    assert set(step["request.ids"]) == set(run.truth()["batches"][step["step.number"] - 1])
    for at in range(3):
        assert request(run, f"doomed-{at}")["error.type"] == "EngineDeadError"
