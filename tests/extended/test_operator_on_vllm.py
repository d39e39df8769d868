"""vLLM, with its engine core in another process, under the Operator's SDK and with no launcher."""

import pytest

from support import operator_sdk
from support.launching import RIG, run_script

pytestmark = pytest.mark.engine
SCRIPT = """
import json
from rig_engine import ARGUMENTS
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(**ARGUMENTS, num_gpu_blocks_override=200)
    prompts = [{"prompt_token_ids": [3 + at] * 50} for at in range(4)]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=20, ignore_eos=True, detokenize=False), use_tqdm=False)
    print("RESULT", json.dumps([len(each.outputs[0].token_ids) for each in outputs]))
"""


def test_start_up_requests_and_tokens_arrive(tmp_path):
    variables = operator_sdk.inject(tmp_path, RIG)
    run = run_script(tmp_path, SCRIPT, environment="vllm", launcher=False, variables=variables)
    assert (len(run.telemetry.spans("startup")), len(run.telemetry.spans("request"))) == (1, len(run.result))
    assert [point.value for point in run.telemetry.points("tokens", {"token.type": "output"})] == [sum(run.result)]
