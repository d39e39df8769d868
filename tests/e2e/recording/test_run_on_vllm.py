"""Real vLLM finishes a large batch, and is then killed with a long queue."""

import pytest

from support.launching import Launch
from unit.report.reporting import data

pytestmark = pytest.mark.engine
PROGRAM = """
import json
from rig_engine import ARGUMENTS
from vllm import LLM, SamplingParams

llm = LLM(**ARGUMENTS, additional_config={"kill_at": 200, "truth": "."})
def generate(count, tokens):
    wanted = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
    return llm.generate([{"prompt_token_ids": [3] * 8}] * count, wanted, use_tqdm=False)
print("RESULT", json.dumps(sum(len(each.outputs[0].token_ids) for each in generate(10_000, 2))), flush=True)
generate(8_000, 900)
"""


def test_every_request_and_the_crash_are_recorded(tmp_path):
    command = ["otel-llm-inference", "run", "--out", "out", "--", "python", "-c", PROGRAM]
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": 0, "OTEL_METRIC_EXPORT_INTERVAL": None}
    run = Launch(tmp_path, command, "vllm", variables, launcher=False).finish(137)
    found = data(tmp_path / "out")
    finished = [each["output_tokens"] for each in found["requests"] if not each["error_type"]]
    assert (len(finished), sum(finished), len(found["requests"])) == (10_000, run.result, 18_000)
    # The worker died in its last batch, and the output of the one before may not have been taken up.
    *earlier, last_but_one, _ = map(len, run.truth()["batches"])
    assert sum(each["output_tokens"] for each in found["requests"]) - sum(earlier) in (0, last_but_one)
    problems = {each["name"]: each["summary"] for each in found["findings"] if each["severity"] != "note"}
    if slowed := problems.pop("slow-step", None):  # so many requests fill the heap, and the machine may be busy
        assert "waiting for a CPU" in slowed or "garbage collection" in slowed
    assert list(problems) == ["crash", "failed-request"]
