"""CuTeDSL, TileLang, FlashInfer and Triton's autotuner, each on its own code. docs/support.md has the stand-ins."""

import re

import pytest

from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine
STALL_SECONDS = 3


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    caches = "TRITON_CACHE_DIR", "TILELANG_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "CUTE_DSL_CACHE_DIR"
    variables = {name: folder / name for name in caches} | {
        "CUDA_HOME": folder,
        "CUTE_DSL_ARCH": "sm_90a",
        "FLASHINFER_CUDA_ARCH_LIST": "9.0",
        "OTEL_LLM_INFERENCE_STALL_SECONDS": STALL_SECONDS,
    }
    return Launch(folder, ["python", PROGRAMS / "kernel_compilers.py"], "vllm", variables).finish()


def compiles(run, kind):
    return run.telemetry.spans("compile", {"compile.kind": kind})


def test_each_tuning_is_one_compile_with_its_configurations_beneath(run):
    _, late = tunings = compiles(run, "triton_autotune")
    assert len(tunings) == run.result["tunings"]
    assert sum(len(run.telemetry.children(each, "compile")) for each in tunings) == run.result["benchmarks"]
    assert (late["stage"], late["compile.miss.dimension"], late["compile.miss.size"]) == ("serving", "count", 33)


def test_one_that_outlasts_the_stall_limit_is_no_stall(run):
    assert compiles(run, "triton_autotune")[-1].seconds > STALL_SECONDS
    assert not run.telemetry.spans("stall")


def test_compiles_in_vllms_pool_of_threads_last_as_long_as_triton_says(run):
    spans = run.telemetry.spans("compile", {"code.function.name": "fill"})
    assert sorted(span["compile.inputs"][-1] for span in spans) == sorted(run.result["pooled"])
    for span in spans:
        truth = run.result["pooled"][span["compile.inputs"][-1]]
        assert span.seconds >= truth["seconds"] > 0
        assert (span["compile.cache"], span["stage"]) == ("hit" if truth["is_hit"] else "miss", "warmup")
        assert span.parent_id == run.telemetry.span("warmup").id
        assert "in warm_in_pool.<locals>.submit" in span["code.stacktrace"]
    assert max(span.start for span in spans) < min(span.end for span in spans)


def test_cutedsl_compiles_once_however_it_is_called(run):
    assert [span["code.function.name"] for span in compiles(run, "cutedsl")] == ["launch_empty", "on_the_host"]


def test_tilelang_compiles_equal_those_in_its_log(run):
    [span] = compiles(run, "tilelang")
    assert run.output.count("TileLang begins to compile") == 1
    assert (span["code.function.name"], span["compile.cache"], span["request.ids"]) == ("doubling", "miss", ["only"])
    assert run.result["values"] == [4] * 4


def test_flashinfer_builds_a_module_and_then_finds_it_built(run):
    [name] = re.findall(r"Building JIT module (\w+)", run.output)
    seen = [(span["code.function.name"], span["compile.cache"]) for span in compiles(run, "flashinfer")]
    assert seen == [(name, "miss"), (name, "hit")]
