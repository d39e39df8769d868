"""Three requests, the first of which ends early and the last of which has a penalty.

Arguments: the executor, `async` or `sync`, the worker's options.
"""

import json
import sys

from rig_engine import ARGUMENTS
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    executor, scheduling, options = sys.argv[1:]
    arguments = ARGUMENTS | {"distributed_executor_backend": executor, "async_scheduling": scheduling == "async"}
    llm = LLM(**arguments, additional_config=json.loads(options))
    sampling = [SamplingParams(max_tokens=most, ignore_eos=True, temperature=0) for most in (10, 50, 50)]
    sampling[-1].presence_penalty = 0.5
    llm.generate([{"prompt_token_ids": [5 + at] * 20} for at in range(3)], sampling, use_tqdm=False)
