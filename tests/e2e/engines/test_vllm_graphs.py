"""CUDA graphs and Triton: vLLM's and Triton's own code, over a stub of the CUDA driver."""

import pytest

from otel_llm_inference.report.model import scheduler_limits
from support.launching import PROGRAMS, Launch
from support.recordings import recorded_by

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TRITON_CACHE_DIR": folder / "triton"}
    return Launch(folder, ["python", PROGRAMS / "vllm_graphs.py", folder], "vllm", variables).finish()


def test_each_captured_size_is_a_compile(run):
    startup = run.telemetry.span("startup")
    spans = [
        s for s in run.telemetry.spans("compile", {"compile.kind": "cuda_graph"}) if s.trace_id == startup.trace_id
    ]
    sizes = [span["compile.inputs"][0] for span in spans]
    assert sizes == ["tokens=4", "batch=4 tokens=4", "batch=2 tokens=2", "batch=1 tokens=1"]
    assert sum(span["compile.backend"] == "full" for span in spans) == run.truth()["full_graphs"]


def test_steps_without_a_graph_and_padding_equal_the_dispatchers_choices(run):
    choices = run.truth()["dispatches"]
    assert run.telemetry.total("step.without_graph") == sum(mode == "NONE" for mode, _, _ in choices) > 0
    assert run.telemetry.total("bucket.uses") == sum(mode == "FULL" for mode, _, _ in choices)
    assert run.telemetry.total("step.padding_tokens") == sum(padded - real for _, padded, real in choices) > 0


def test_a_replay_pads_its_steps_as_the_dispatcher_did(run):
    recorded = recorded_by(run)
    graphs = scheduler_limits.of(recorded, *recorded.engines).graphs
    for mode, padded, real in run.truth()["dispatches"]:
        assert next((each for each in graphs if each >= real), None) == (None if mode == "NONE" else padded)


def test_unused_sizes_show_with_their_cost(run):
    unused = {point["bucket.shape"] for point in run.telemetry.points("bucket.unused_time") if point.value}
    assert unused == {"tokens=4", "batch=1 tokens=1"}
    states = {
        point["bucket.state"]: point.value for point in run.telemetry.points("buckets", {"bucket.family": "full"})
    }
    assert states == {"declared": 3, "warmed": 3, "used": 2, "unused": 1, "missed": 0}


def test_warm_up_warns_of_batches_that_no_graph_covers(run):
    gap = "full buckets reach batch=4, but the scheduler may send batch=256"
    assert run.telemetry.spans("warmup")[0]["warmup.gaps"] == [gap]
    assert [line.split()[0] for line in run.log if gap in line] == ["INFO", "WARNING"]
    # The first step is the prefill. In the others a request has one token.
    beyond = [real for mode, _, real in run.truth()["dispatches"][1:] if mode == "NONE"]
    assert run.telemetry.total("warmup.gap.steps", {"warmup.gap.reach": "beyond"}) == len(beyond) > 0


def test_a_gap_counts_speculative_tokens(run):
    assert run.truth()["speculative_mode"] == "NONE"
    gap = "piecewise buckets reach tokens=4, but the scheduler may send tokens=6"
    assert [line.split()[0] for line in run.log if line.endswith(gap)] == ["INFO"]  # no step came after it


def test_triton_compiles_equal_those_that_vllms_own_hook_still_sees(run):
    first, late, _, woken = spans = run.telemetry.spans("compile", {"compile.kind": "triton"})
    assert len(spans) == len(run.truth()["triton_hook_calls"])
    assert [span["compile.cache"] for span in spans] == ["miss", "miss", "miss", "hit"]
    assert (first["stage"], late["stage"], woken["stage"]) == ("warmup", "serving", "warmup")
    assert (late["compile.miss.dimension"], late["compile.miss.size"], len(late["request.ids"])) == ("BLOCK", 64, 3)


def test_a_triton_compile_for_no_new_constant_is_explained(run):
    _, span = run.telemetry.spans("compile", {"compile.kind": "triton", "stage": "serving"})
    assert span["compile.summary"].startswith("count is i32 (no multiple of 16), and was i32 (a multiple of 16); ")


def test_waking_is_warm_up_again(run):
    woken = run.telemetry.spans("warmup")[1]
    assert [span["compile.kind"] for span in run.telemetry.children(woken, "compile")] == ["triton", "cuda_graph"]
