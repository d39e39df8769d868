"""`LLM(...)` on the makers' vLLM, in two processes, with offloading, preemptions and late compiles."""

import re

import pytest

from support.launching import PROGRAMS, USUAL_START, Launch

pytestmark = pytest.mark.engine


def launch(folder, **options):
    return Launch(folder, ["python", PROGRAMS / "vllm_offline.py", folder], "vllm", **options).finish()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    variables = {"OTEL_LLM_INFERENCE_LOG_REQUESTS": "true", "OTEL_LLM_INFERENCE_TOP_REQUESTS": "3"}
    return launch(tmp_path_factory.mktemp("instrumented"), variables=USUAL_START | variables)


@pytest.fixture(scope="module")
def telemetry(run):
    return run.telemetry


@pytest.fixture(scope="module")
def truth(run):
    return run.truth()


def test_the_engine_does_the_same_as_without_us(run, truth, tmp_path):
    plain = launch(tmp_path, launcher=False)
    assert run.result == plain.result
    assert truth["compiles"] == plain.truth()["compiles"]
    assert [list(batch.values()) for batch in truth["batches"]] == [list(b.values()) for b in plain.truth()["batches"]]
    assert not plain.telemetry.exports


def test_startup_is_one_trace_across_processes(telemetry):
    root = telemetry.span("startup")
    parts = [span for span in telemetry.all_spans if span.trace_id == root.trace_id and span is not root]
    assert all(root in telemetry.ancestors(span) and root.start <= span.start <= span.end <= root.end for span in parts)
    names = {span.name.removeprefix("llm_inference.") for span in parts}
    assert names >= {"imports", "model.load", "kv_cache.init", "warmup", "warmup.phase", "compile"}
    assert names >= {"Worker init", "Prepare model"}, "vLLM's own spans"
    assert telemetry.span("imports")["process.pid"] != telemetry.span("model.load")["process.pid"]
    assert (telemetry.span("imports")["role"], telemetry.span("model.load")["role"]) == ("program", "engine_core")


def test_finished_phases_arrive_while_later_ones_run(telemetry):
    assert telemetry.span("model.load").arrived < telemetry.span("startup").arrived


def test_layout(telemetry, truth):
    cache = telemetry.span("kv_cache.init")
    assert (cache["kv_cache.blocks"], cache["kv_cache.block_size"]) == (truth["blocks"], 32)
    assert (cache["kv_cache.groups"], cache["kv_cache.tensors"]) == (1, 2)
    assert cache["kv_cache.layout"] == ["2 x (34, 2, 32, 2, 64) float32"]
    assert cache["kv_cache.bytes"] == 2 * 34 * 2 * 32 * 2 * 64 * 4


def test_compiles_equal_the_backends_calls(telemetry, truth):
    seen = [(span["compile.inputs"], span.get("step.number", 0), span["stage"]) for span in telemetry.spans("compile")]
    assert seen == [
        ([f"{tuple(each['shape'])} float32"], each["step"], "serving" if each["step"] else "warmup")
        for each in truth["compiles"]
    ]
    assert telemetry.total("compiles", {"stage": "warmup"}) == 3
    assert telemetry.total("compiles", {"stage": "serving"}) == 2


def test_a_late_compile_names_its_step_requests_and_caller(telemetry, truth):
    for compile in telemetry.spans("compile", {"stage": "serving"}):
        step = next(telemetry.ancestors(compile))
        assert set(compile["request.ids"]) == set(truth["batches"][step["step.number"] - 1])
        assert compile["compile.backend"] == "rig_backend"
        assert compile["code.stacktrace"].endswith("RigWorker.run_batch")
        assert compile.seconds >= 0.3


def test_log_lines(run):
    log = "\n".join(run.log)
    assert len(re.findall(r"INFO .* compile in warm-up.*\(\d, 8\) float32.* > RigWorker", log)) == 3
    assert len(re.findall(r"WARNING .* compile after warm-up.*\([56], 8\) float32", log)) == 2
    assert "KV cache: 34 blocks of 32 tokens" in log
    assert "warm-up phase profile" in log
    logged = re.findall(r"request (\S+) finished .* peak KV blocks (\d+), peak CPU blocks \d+", log)
    assert {id: int(peak) for id, peak in logged} == run.truth()["peaks"]


def test_every_step_is_counted_and_few_are_spans(telemetry, truth):
    batches = truth["batches"]
    assert telemetry.samples("step.duration") == telemetry.samples("step.requests") == len(batches)
    assert telemetry.total("step.requests") == sum(map(len, batches))
    assert telemetry.total("step.tokens") == sum(sum(batch.values()) for batch in batches)
    steps = telemetry.spans("step")
    assert {span["step.kept"] for span in steps} >= {"sample", "compile", "preemption"}
    assert len(steps) < len(batches) / 2
    for span in steps:
        batch = batches[span["step.number"] - 1]
        assert (set(span["request.ids"]), span["batch.tokens"]) == (set(batch), sum(batch.values()))


def test_requests(run, telemetry, truth):
    requests = telemetry.spans("request")
    assert {span["request.id"]: span["request.device_blocks.peak"] for span in requests} == truth["peaks"]
    assert len({span.trace_id for span in [*requests, telemetry.span("startup")]}) == 7
    for span in requests:
        id, (prompt, output) = span["request.id"], run.result[span["gen_ai.response.id"]]
        steps = [number for number, batch in enumerate(truth["batches"], 1) if id in batch]
        computed = sum(batch.get(id, 0) for batch in truth["batches"])
        assert (span["gen_ai.usage.input_tokens"], span["gen_ai.usage.output_tokens"]) == (prompt, len(output))
        assert (span["request.first_step"], span["request.last_step"]) == (steps[0], steps[-1])
        assert span["request.recomputed_tokens"] == computed - (prompt + len(output) - 1)
        assert span["request.preemptions"] == truth["preemptions"].get(id, 0)
        assert len(telemetry.children(span, "request.preempted")) == span["request.preemptions"]
        assert span["gen_ai.response.finish_reasons"] == ["length"]
        assert span["request.host_blocks.peak"] == prompt // 32  # this connector stores prompts alone


def test_a_requests_stretches_fill_its_time(telemetry):
    for span in telemetry.spans("request"):
        parts = sorted(telemetry.children(span), key=lambda part: part.start)
        parts = [part for part in parts if not part.name.endswith("compile_wait")]
        assert [part.name.rpartition(".")[2] for part in parts[:3]] == ["queue", "prefill", "decode"]
        assert [span.start, *(part.end for part in parts)] == [*(part.start for part in parts), span.end]


def test_preemptions_and_copies(telemetry, truth):
    assert (
        telemetry.total("preemptions") == len(telemetry.spans("preemption")) == sum(truth["preemptions"].values()) > 0
    )
    assert telemetry.total("kv_cache.io", {"direction": "to_host"}) == truth["stored"] > 0
    assert telemetry.total("kv_cache.io", {"direction": "to_device"}) == truth["loaded"] > 0


def test_pool_states_sum_to_the_limit_in_every_export(telemetry, truth):
    exports = [export for export in telemetry.exports if telemetry.points("kv_cache.limit", export=export)]
    for export in exports:
        for tier in {"tier": "device"}, {"tier": "host"}:
            assert telemetry.total("kv_cache.usage", tier, export) == telemetry.total("kv_cache.limit", tier, export)
        assert telemetry.total("kv_cache.limit", {"tier": "device"}, export) == truth["blocks"]
    assert telemetry.total("kv_cache.usage", {"kv_cache.state": "active"}) == 0


def test_the_largest_holders_have_series_that_end_with_them(telemetry, truth):
    named = [
        {point["request.id"] for point in telemetry.points("kv_cache.request.usage", export=export)} - {"other"}
        for export in telemetry.exports
    ]
    assert max(map(len, named)) == 3
    assert set().union(*named) <= truth["peaks"].keys()
    assert not named[-1]


def test_latency_histograms_count_every_request_and_open_its_trace(telemetry):
    traces = {span.trace_id for span in telemetry.spans("request")}
    for name in "request.duration", "time_to_first_token", "time_per_output_token":
        assert telemetry.samples(f"gen_ai.server.{name}") == 6
    for name in "gen_ai.server.request.duration", "gen_ai.server.time_to_first_token", "kv_cache.request.peak":
        examples = {trace for point in telemetry.history(name) for trace in point.exemplar_traces}
        assert examples
        assert examples <= traces
    assert telemetry.samples("inter_token_latency") == 6 * 339
    assert telemetry.total("tokens", {"token.type": "output"}) == 6 * 340
