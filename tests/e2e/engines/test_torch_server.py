"""Steps and stages in a plain torch server."""

import pytest

from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine
COMMAND = ["python", PROGRAMS / "torch_server.py"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("server"), COMMAND, "vllm").finish()


def test_outputs_frames_and_graphs_equal_a_plain_run(run, tmp_path):
    assert run.result == Launch(tmp_path, COMMAND, "vllm", launcher=False).finish().result


def test_each_outermost_call_outside_warm_up_is_a_step(run):
    steps = {point["gen_ai.request.model"]: point.count for point in run.telemetry.points("step.duration")}
    assert steps == {"InPlace": 1, "Whole": 1, "Broken": 2, "Leaf": 41}
    assert run.telemetry.total("step.requests", {"gen_ai.request.model": "Leaf"}) == 7 + 40 * 2
    assert not run.telemetry.points("step.tokens")


def test_the_stage_is_unknown_until_the_script_says_otherwise(run):
    *earlier, warm, late = run.telemetry.spans("compile")
    assert {span["stage"] for span in earlier} == {"unknown"}
    assert list(run.telemetry.ancestors(warm))[-1] is run.telemetry.span("startup")
    assert (warm["stage"], late["stage"], late["compile.miss.size"]) == ("warmup", "serving", 7)
    assert next(run.telemetry.ancestors(late))["batch.size"] == 7
