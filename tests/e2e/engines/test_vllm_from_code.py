"""`instrument()` and `uninstrument()` from code, on an engine that runs in the caller's process."""

import pytest

from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("from-code")
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OTEL_LLM_INFERENCE_STEP_SPANS": "all"}
    return Launch(folder, ["python", PROGRAMS / "vllm_from_code.py", folder], "vllm", variables, False).finish()


def spans_of(run, name):
    return run.telemetry.spans("request", {"gen_ai.response.id": run.result["answers"][name]["id"]})


def test_everything_goes_to_the_callers_providers(run):
    assert {item.resource["service.name"] for item in run.telemetry.all_spans + run.telemetry.exports[-1]} == {
        "from-code"
    }
    assert run.telemetry.span("startup").trace_id == run.telemetry.span("kv_cache.init").trace_id


def test_every_step_is_a_span_until_uninstrument(run):
    assert [span["step.number"] for span in run.telemetry.spans("step")] == list(range(1, run.result["steps"] + 1))
    assert run.result["restored"]


def test_a_request_with_no_caller_is_its_own_root(run):
    [span] = spans_of(run, "alone")
    assert not span.parent_id
    assert span.trace_id != run.telemetry.span("startup").trace_id


def test_both_sequences_of_a_request_join_the_active_span_and_share_blocks(run):
    pair = spans_of(run, "pair")
    assert [span.parent_id for span in pair] == [run.telemetry.span("caller").id] * 2
    assert [span["gen_ai.usage.output_tokens"] for span in pair] == run.result["answers"]["pair"]["lengths"]
    assert run.result["answers"]["pair"]["cached"] in [span["gen_ai.usage.cache_read.input_tokens"] for span in pair]
    assert [span["request.shared_blocks.peak"] for span in pair] == [100 // 32] * 2


def test_an_unsampled_request_is_counted_but_not_traced(run):
    assert not spans_of(run, "unsampled")
    assert run.telemetry.samples("gen_ai.server.request.duration") == 6


def test_a_chat_is_told_from_a_completion(run):
    operations = [span["gen_ai.operation.name"] for name in ("alone", "chat") for span in spans_of(run, name)]
    assert operations == ["text_completion", "chat"]


def test_a_stop_string_is_no_abort(run):
    [span] = spans_of(run, "stopped")
    assert span["gen_ai.response.finish_reasons"] == ["stop"]
    assert [span["gen_ai.usage.output_tokens"]] == run.result["answers"]["stopped"]["lengths"]


def test_with_no_host_tier_there_is_no_host_series_and_startup_says_why(run):
    assert {point["tier"] for point in run.telemetry.history("kv_cache.usage")} == {"device"}
    assert not run.telemetry.history("kv_cache.io")
    assert "no KV connector" in run.telemetry.span("scheduler.init")["kv_cache.host_tier.absent"]
