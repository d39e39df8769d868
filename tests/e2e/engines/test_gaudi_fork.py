"""The Habana fork's adapter, on the real V0 engine with STAND-INS of our own writing for the fork's runners."""

import pytest

from support.launching import PROGRAMS, RIG, Launch

pytestmark = pytest.mark.engine
DECODE = {"bucket.family": "decode"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    variables = {"PYTHONPATH": f"{RIG / 'v0'}:{RIG / 'habana'}", "VLLM_USE_V1": "0"}
    command = ["python", PROGRAMS / "vllm_habana_fork.py"]
    return Launch(tmp_path_factory.mktemp("fork"), command, "vllm-v0", variables).finish()


@pytest.fixture(params=["early", "last"])
def engine(request):
    return {"gen_ai.request.model": request.param}


@pytest.fixture
def truth(run, engine):
    return run.result[engine["gen_ai.request.model"]]


def test_each_bucket_is_a_phase_and_the_memory_profile_is_none(run, engine):
    warmup = run.telemetry.span("warmup", engine)
    assert [(each["phase"], each["bucket.shape"]) for each in run.telemetry.children(warmup, "warmup.phase")] == [
        ("prefill", "batch=4 query=32 blocks=0"),
        *(("decode", f"batch=4 query=1 blocks={blocks}") for blocks in (4, 8, 12)),
    ]
    assert warmup["warmup.gaps"] == ["decode buckets reach blocks=12, but the scheduler may send blocks=13"]
    profile = run.telemetry.span("warmup.phase", engine | {"phase": "profile"})
    assert (profile["batch.tokens"], run.telemetry.children(profile)) == (96, [])


def test_the_miss_is_one_late_compile_with_its_blocks(run, engine, truth):
    step, call = next((step, call) for step, call in enumerate(truth["calls"], 1) if call["shape"][2] > 12)
    compile = run.telemetry.span("compile", engine)
    assert (compile["stage"], compile["compile.kind"], compile["step.number"]) == ("serving", "vendor", step)
    assert (compile["compile.miss.dimension"], compile["compile.miss.size"]) == ("blocks", call["shape"][2])
    assert (compile["batch.size"], compile["batch.padded_size"]) == (len(truth["batches"][step - 1]), call["shape"][0])
    assert compile["batch.block_references"] == len(call["blocks"])
    assert compile["batch.distinct_blocks"] == len(set(call["blocks"]))
    assert compile["batch.padding_blocks"] == call["from_padding"] > 0
    assert compile.links == [run.telemetry.span("preemption", engine).id]


def test_buckets_and_padding_are_counted(run, engine, truth):
    total, calls = run.telemetry.total, truth["calls"]
    assert total("buckets", engine | DECODE | {"bucket.state": "declared"}) == 3
    assert total("bucket.uses", engine) == len(calls)
    assert total("bucket.uses", engine | {"bucket.state": "missed"}) == sum(call["shape"][2] > 12 for call in calls)
    for family, is_decode in ("prefill", False), ("decode", True):
        ours = [(*call["shape"][:2], call["tokens"]) for call in calls if bool(call["blocks"]) == is_decode]
        wasted = sum(rows * query - tokens for rows, query, tokens in ours)
        assert total("step.padding_tokens", engine | {"bucket.family": family}) == wasted > 0
