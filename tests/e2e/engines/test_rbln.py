"""The real vllm-rbln 0.12 plugin, with STUBS for the vendor's compiler, device and kernels."""

import re
from collections import Counter

import pytest

from support.launching import PROGRAMS, RIG, Launch

pytestmark = pytest.mark.engine
VARIABLES = {
    "PYTHONPATH": RIG / "rbln",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_RBLN_USE_DEVICE_TENSOR": "0",
    "VLLM_RBLN_NUMA": "0",
    "VLLM_RBLN_METRICS": "1",  # the plugin then patches some of the methods that we hook
}


def label(shape):
    return "batch={} query={}".format(*shape)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    command = ["python", PROGRAMS / "vllm_rbln_stubbed.py"]
    return Launch(tmp_path_factory.mktemp("rbln"), command, "vllm-rbln", VARIABLES).finish()


@pytest.fixture(scope="module")
def telemetry(run):
    return run.telemetry


@pytest.fixture(scope="module")
def truth(run):
    return run.result


@pytest.fixture(scope="module")
def warmed(truth):
    return [label(each["tokens"]) for each in truth["compiles"][: truth["warmup_compiles"]]]


def test_both_warm_ups_have_one_phase_for_each_bucket(telemetry, truth, warmed):
    warmups = telemetry.spans("warmup")
    first, second = (
        [
            (span["phase"], span.get("bucket.shape", span["batch.size"]))
            for span in telemetry.children(each, "warmup.phase")
        ]
        for each in warmups
    )
    assert second == list(zip(["prefill", "decode", "decode"], warmed, strict=True))
    assert first == second + [("sampler", size) for size in truth["buckets"]]
    assert len(telemetry.spans("warmup.phase")) == len(first + second) + 1, "and the memory profile"
    assert {each.parent_id for each in warmups} == {telemetry.span("startup").id}


def test_each_backend_call_is_one_compile_with_stack_and_shapes(run, telemetry, truth):
    compiles, stages = telemetry.spans("compile"), re.findall(r"rbln_backend: stage=(\w+)", run.output)
    assert len(compiles) == len(truth["compiles"]) == telemetry.total("compiles")
    for compile, call in zip(compiles, truth["compiles"], strict=True):
        assert compile["compile.inputs"][0] == f"{tuple(call['tokens'])} int32"
        assert f"RBLNModelRunner.{call['caller']}" in compile["code.stacktrace"]
        assert "rbln_backend" in compile["compile.backend"]
        if compile["stage"] == "warmup":
            assert next(telemetry.ancestors(compile))["bucket.shape"] == label(call["tokens"])
    assert telemetry.total("compiles", {"stage": "serving"}) == stages.count("runtime") == 1


def test_the_late_compile_blames_the_batch_and_not_the_resized_cache(telemetry, truth):
    step, forward = next(
        (step, each)
        for step, each in enumerate(truth["forwards"], 1)
        if each["padded"] == truth["compiles"][-1]["tokens"]
    )
    late = telemetry.span("compile", {"stage": "serving"})
    assert (late["step.number"], late["batch.size"]) == (step, forward["real"][0])
    assert (late["compile.miss.dimension"], late["compile.miss.size"]) == ("input_ids.shape[0]", forward["padded"][0])
    assert late["compile.miss.warmed_sizes"] == truth["buckets"]
    assert late.links == [telemetry.span("preemption").id]


def test_the_cache_is_reported_as_compiled_and_as_resized(run, telemetry, truth):
    before, after = map(int, re.search(r"reallocating KV cache: (\d+) -> (\d+) blocks", run.output).groups())
    for span, blocks in zip(telemetry.spans("kv_cache.init"), (before, after), strict=True):
        assert span["kv_cache.blocks"] == blocks
        assert span["kv_cache.bytes"] == truth["cache_bytes"] * blocks // after
        assert span["kv_cache.layout"] == [f"{len(truth['cache'])} x {(blocks, *truth['cache'][0][1:])} bfloat16"]
    assert telemetry.total("kv_cache.limit") == truth["pool"] == after != before
    assert telemetry.total("kv_cache.memory.limit") == truth["cache_bytes"]


@pytest.mark.parametrize("family", ["prefill", "decode"])
def test_buckets_and_padding(telemetry, truth, warmed, family):
    where = {"bucket.family": family}
    forwards = [each for each in truth["forwards"] if each["prefill"] == (family == "prefill")]
    uses = Counter(label(each["padded"]) for each in forwards)
    points = telemetry.points("bucket.uses", where)
    assert {each["bucket.shape"]: each.value for each in points} == uses
    assert {each["bucket.shape"] for each in points if each["bucket.state"] == "missed"} == uses.keys() - warmed
    wasted = sum(each["padded"][0] * each["padded"][1] - each["real"][0] * each["real"][1] for each in forwards)
    assert telemetry.total("step.padding_tokens", where) == wasted > 0
    declared = telemetry.total("buckets", where | {"bucket.state": "declared"})
    assert declared == (1 if family == "prefill" else len(truth["buckets"]))


def test_the_plugins_own_scheduler_is_followed(telemetry, truth):
    assert truth["classes"] == ["RBLNScheduler", "RBLNKVCacheManager"]
    assert telemetry.samples("step.duration") == len(truth["forwards"])
    assert telemetry.total("step.tokens") == sum(each["real"][0] * each["real"][1] for each in truth["forwards"])
    assert telemetry.total("preemptions") == truth["preemptions"] > 0
    assert telemetry.total("kv_cache.usage", {"kv_cache.state": "active"}) == 0


def test_the_only_warning_is_the_late_compile(run):
    assert ["compile after warm-up" in line for line in run.log if "WARNING" in line] == [True]
