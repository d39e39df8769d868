"""A real model pickles, copies and compares as in a plain run. vLLM's environment has dill and cloudpickle."""

import pytest

from support.launching import CHECKOUT, Launch

pytestmark = pytest.mark.engine
PROGRAM = ["python", CHECKOUT / "tests/support/programs/pickled_models.py"]


def run(folder, *arguments, **options):
    folder.mkdir()
    return Launch(folder, [*PROGRAM, *arguments], environment="vllm", **options).finish()


def test_a_model_of_the_programs_own_class(tmp_path):
    plain, hooked = run(tmp_path / "plain", launcher=False), run(tmp_path / "hooked")
    assert hooked.result == plain.result
    assert [span["gen_ai.usage.output_tokens"] for span in hooked.telemetry.spans("request")] == [3] * 4
    assert hooked.telemetry.samples("step.duration") == 3 * 4
    loaded = run(tmp_path / "loaded", "load", hooked.folder, launcher=False)
    assert loaded.result == dict.fromkeys(["dill.pickle", "cloudpickle.pickle"], plain.result["tokens"])
