"""vLLM 0.9.2's V0 engine, with a model-free worker, through the launcher."""

import shutil

import pytest

from support.launching import PROGRAMS, RIG, Launch
from support.vllm_server import Server

pytestmark = pytest.mark.engine
OFFLINE = {"gen_ai.request.model": "rig"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    variables = {"PYTHONPATH": RIG / "v0", "VLLM_USE_V1": "0", "OTEL_LLM_INFERENCE_STEP_SPANS": "all"}
    return Launch(tmp_path_factory.mktemp("v0"), ["python", PROGRAMS / "vllm_v0.py"], "vllm-v0", variables).finish()


def test_nothing_is_said_of_v1(run):
    assert [line for line in run.log if "WARNING" in line] == []
    hooks = {point["hook.name"] for point in run.telemetry.points("hook.status")}
    assert "vllm.v0.scheduler.schedule" in hooks
    assert all(name.startswith(("vllm.v0.", "vllm.early_v1.")) for name in hooks if name.startswith("vllm."))


def test_start_up_is_one_trace(run):
    root = run.telemetry.span("startup", OFFLINE)
    parts = sorted(run.telemetry.children(root), key=lambda span: span.start)
    assert [span.name.removeprefix("llm_inference.") for span in parts] == [
        "imports",
        "engine.config",
        "worker.init",
        "device.init",
        "model.load",
        "warmup.phase",
        "kv_cache.init",
        "warmup",
        "scheduler.init",
    ]
    profile, layout, warmup, scheduler = parts[5:]
    assert (root["engine.version"], profile["phase"], profile["batch.size"]) == ("0.9.2", "profile", 16)
    assert layout["kv_cache.layout"] == ["2 x (2, 14, 8, 2, 64) float32"]
    assert layout["kv_cache.bytes"] == 14 * run.result["block_bytes"]
    assert (scheduler["kv_cache.host_tier"], scheduler["kv_cache.host_blocks"]) == ("swap", 64)
    (capture,) = run.telemetry.children(warmup)
    graphs = run.telemetry.children(capture, "warmup.phase")
    assert [(each["phase"], each["batch.size"]) for each in graphs] == [("capture", size) for size in (4, 2, 1)]


def test_steps_are_those_that_the_worker_ran(run):
    ours = [(set(step["request.ids"]), step["batch.tokens"]) for step in run.telemetry.spans("step", OFFLINE)]
    assert ours == [(set(batch), sum(each["tokens"] for each in batch.values())) for batch in run.result["batches"]]
    assert run.telemetry.total("tokens", {**OFFLINE, "token.type": "output"}) == run.result["output_tokens"]


def test_swaps_are_those_that_the_worker_was_told_of(run):
    telemetry, truth = run.telemetry, run.result
    for direction in "to_host", "to_device":
        assert telemetry.total("kv_cache.io", {**OFFLINE, "direction": direction}) == truth[direction] > 0
    assert telemetry.total("preemptions", {**OFFLINE, "preemption.mode": "swap"}) == truth["preemptions"]
    stretches = telemetry.spans("request.preempted")
    assert sum(each["preemption.blocks_released"] for each in stretches) == truth["to_host"]
    assert telemetry.total("kv_cache.memory.limit", {**OFFLINE, "tier": "host"}) == 64 * truth["block_bytes"]
    for request in telemetry.spans("request", OFFLINE):
        held = [batch.get(request["request.id"], {"blocks": 0})["blocks"] for batch in truth["batches"]]
        swapped = [each["preemption.blocks_released"] for each in telemetry.children(request, "request.preempted")]
        assert request["request.device_blocks.peak"] == max(held)
        assert request["request.host_blocks.peak"] == max(swapped, default=0)
        assert request["request.recomputed_tokens"] == 0


def test_each_sample_is_in_the_callers_trace_with_the_clients_id(run):
    requests = run.telemetry.children(run.telemetry.span("offline"), "request")
    assert {each["request.id"]: each["gen_ai.response.id"] for each in requests} == {
        "0": "0",
        "1": "1",
        "2_parallel_sample_0": "2",
        "2_parallel_sample_1": "2",
    }
    assert [each["gen_ai.response.finish_reasons"] for each in requests] == [["length"]] * 4


def test_the_asynchronous_engine_keeps_its_callers_apart(run):
    requests = {each["request.id"]: each for each in run.telemetry.spans("request", {"gen_ai.request.model": "async"})}
    assert requests["traced"].parent_id == run.telemetry.span("first").id
    assert requests["untraced"].parent_id == ""
    assert (requests["remote"].trace_id, requests["remote"].parent_id) == ("ab" * 16, "cd" * 8)
    assert requests["too long"]["error.type"] == "ValueError"
    stretches = {each.name.rpartition(".")[2] for each in run.telemetry.children(requests["traced"])}
    assert stretches == {"queue", "prefill", "decode"}


def test_its_server_counts_a_wait_in_a_middleware(tmp_path):
    variables = {"PYTHONPATH": f"{RIG / 'v0'}:{tmp_path}", "VLLM_USE_V1": "0"}
    shutil.copy(RIG / "rig_middleware.py", tmp_path)  # The rest of that folder is a platform for V1.
    flags = "--middleware", "rig_middleware.Blocking", "--block-size", 8, "--swap-space", 0.01, "--max-model-len", 96
    with Server(tmp_path, {}, *flags, environment="vllm-v0", variables=variables) as server:
        chunks = server.stream("waited", **{"X-Block": "0.23"})
        assert server.post("unknown", {"prompt": "w7", "model": "absent"}).status == 404
        server.stop()
        server.finish()
    refused = server.telemetry.span("request", {"error.type": "404"})
    [span] = [each for each in server.telemetry.spans("request") if each is not refused]
    assert 0.23 <= span["request.time.server"] < span["request.time_to_first_token"] <= chunks[0]
