"""The RTP-LLM adapter on a stand-in. The engine itself has never been run with it."""

import pytest

from otel_llm_inference.dump import reader
from support import dumps
from support.launching import PROGRAMS, RIG, Launch

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    variables = {dumps.ON: folder / "dump", "PYTHONPATH": RIG / "rtp", "OTEL_LLM_INFERENCE_STEP_SPANS": "all"}
    with Launch(folder, ["python", PROGRAMS / "rtp_llm_stand_in.py"], "transformers", variables) as run:
        run.wait_for(lambda: run.telemetry.exports, "an export")
        run.wait_for(lambda: run.telemetry.total("step.tokens", {"phase": "decode"}) == 4, "the last step")
        exports = len(run.telemetry.exports)
        run.wait_for(lambda: len(run.telemetry.exports) > exports, "the next export")
        run.held = {point["request.id"]: point.value for point in run.telemetry.points("kv_cache.request.usage")}
        (folder / "go").touch()
        return run.finish()


def test_results_and_errors_pass_unchanged(run):
    assert run.result == [8, 50, 50, [1, 1], "no kernel", 2]


def test_steps_are_the_targets_eager_forwards(run):
    steps = sorted(run.telemetry.spans("step"), key=lambda span: span["step.number"])
    assert [(span["batch.size"], span["batch.tokens"], span.get("error.type")) for span in steps] == [
        (2, 50, None),
        (2, 2, None),
        (1, 3, "FloatingPointError"),
        (2, 2, None),
    ]
    assert sum("replays CUDA graphs without Python" in line for line in run.log) == 1


def test_each_models_layout_is_in_the_allocators_blocks(run):
    target, draft = sorted(run.telemetry.spans("kv_cache.init"), key=lambda span: span.start)
    assert (target["kv_cache.blocks"], target["kv_cache.block_size"]) == (10, 32)
    assert target["kv_cache.layout"] == ["2 x (20, 2, 1, 16, 8) float32"]
    assert target["kv_cache.bytes"] == 2 * draft["kv_cache.bytes"] == 2 * 20 * 2 * 16 * 8 * 4


def test_blocks_by_row_and_nothing_that_is_unknown(run):
    assert run.held == {"row-0": 3, "row-1": 2, "other": 0}
    assert not run.telemetry.points("kv_cache.usage")
    assert not run.telemetry.points("tokens")


def test_the_dump_has_copies_roles_and_shapes(run):
    steps = dumps.steps(run.folder / "dump")
    assert [(step["step"], step["role"], step["phase"]) for step in steps] == [
        (1, "target", "prefill"),
        (1, "draft", "prefill"),
        (2, "target", "decode"),
        (2, "target", "decode"),
        (3, "target", "prefill"),
        (4, "target", "decode"),
    ]
    assert steps[0]["tensors"] == {
        "input_ids": {"shape": [50], "dtype": "int32"},
        "input_lengths": [40, 10],
        "prefix_lengths": [0, 0],
        "kv_cache_block_id.default": [[1, 2], [3, 0]],
    }
    assert steps[-1]["tensors"]["kv_cache_block_id.window"] == [[-1, 5], [6, 0]]
    assert dumps.events(run.folder / "dump", reader.Failure) == [(3, "FloatingPointError", "no kernel")]


def test_replay_says_that_it_cannot(run):
    done = dumps.replay(None, run.folder / "dump")
    assert (done.returncode, "a dump of rtp-llm cannot be replayed" in done.stderr) == (2, True)
