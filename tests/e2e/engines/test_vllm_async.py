"""AsyncLLM with a spawned core and vLLM's own tracing on, up to the engine's death."""

import json
from collections import Counter

import pytest

from support.collector import Collector
from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("async")
    theirs = Collector("grpc")
    handlers = {"console": {"class": "logging.StreamHandler"}}
    loggers = {"vllm": {"handlers": ["console"], "level": "INFO", "propagate": False}}
    (folder / "logging.json").write_text(json.dumps({"version": 1, "handlers": handlers, "loggers": loggers}))
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_LOGGING_CONFIG_PATH": folder / "logging.json"}
    command = ["python", PROGRAMS / "vllm_async.py", folder, theirs.endpoint]
    try:
        run = Launch(folder, command, "vllm", variables, protocol="grpc").finish()
    finally:
        theirs.stop()
    run.theirs = theirs.telemetry
    return run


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


def test_vllms_own_collector_gets_its_spans_from_every_process_and_none_of_ours(run):
    foreign = [span.id for span in run.telemetry.all_spans if span.scope != "otel_llm_inference"]
    assert Counter(span.id for span in run.theirs.all_spans) == Counter(foreign)
    assert run.theirs.span("Worker init").resource["vllm.process_kind"] == "engine_core"
    assert run.theirs.spans("llm_request")[0].resource["vllm.instrumenting_module_name"] == "vllm.llm_engine"
    assert "Overriding of current TracerProvider" not in run.output


def test_our_log_outlasts_a_logging_configuration_that_does_not_name_it(run):
    assert any("KV cache" in line for line in run.log)


def test_a_direct_callers_id_is_not_cut(run):
    assert request(run, "score-job-7")["request.id"].startswith("score-job-7-")


def test_a_refused_request_has_a_span_and_a_duration(run):
    refused, failure = request(run, "too-long"), {"error.type": run.result["refusal"]}
    assert refused.matches("request", failure)
    assert refused.parent_id == run.telemetry.span("caller").id
    assert run.telemetry.samples("gen_ai.server.request.duration", failure) == 1


@pytest.mark.parametrize("name", ["patient", "hasty"])
def test_a_session_counts_all_its_chunks(run, name):
    span, told = request(run, name), run.result["sessions"][name]
    assert span["gen_ai.usage.input_tokens"] == 50 + 20 + 7
    assert span["gen_ai.usage.output_tokens"] == told["tokens"] == 30
    assert span["gen_ai.response.finish_reasons"] == [told["reason"]]
    assert span.get("gen_ai.request.max_tokens") is None


def test_requests_given_up_during_a_slow_step_are_told_once_and_in_full(run):
    slow = request(run, "slow")
    assert slow["gen_ai.response.finish_reasons"] == ["abort"]
    assert slow["request.last_step"] >= slow["request.first_step"]
    assert request(run, "unseen")["gen_ai.usage.input_tokens"] == 40
    traced = run.telemetry.spans("request")
    assert [span.trace_id for span in traced if span["request.id"].startswith("unseen")] == ["ef" * 16]
    assert run.telemetry.samples("gen_ai.server.request.duration") == len(traced) + 1
    admitted = [span["gen_ai.usage.input_tokens"] for span in traced if span.get("request.first_step")]
    assert run.telemetry.total("tokens", {"token.type": "input"}) == sum(admitted)


def test_the_fatal_step_and_its_requests_are_errors(run):
    assert run.result["errors"] == ["EngineDeadError"] * 3
    step = run.telemetry.span("step", {"error.type": "FloatingPointError", "step.number": len(run.truth()["batches"])})
    assert len(step["request.ids"]) == 3
    assert set(step["request.ids"]) == set(run.truth()["batches"][step["step.number"] - 1])
    for at in range(3):
        assert request(run, f"doomed-{at}")["error.type"] == "EngineDeadError"
