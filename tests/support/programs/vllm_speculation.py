"""Small and then large batches on the rig's made-up GPU. The argument is JSON: the speculative configuration."""

import json
import sys
import time

from rig_engine import ARGUMENTS
from rig_outputs import MIDDLING
from vllm import LLM, SamplingParams


def seconds_for(batch, tokens):
    prompts = [{"prompt_token_ids": [MIDDLING] + [20 + at] * 99} for at in range(batch)]
    start = time.monotonic()
    llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False), use_tqdm=False)
    return time.monotonic() - start


if __name__ == "__main__":
    chosen = {
        "speculative_config": json.loads(sys.argv[1]),
        "async_scheduling": False,
        "max_num_batched_tokens": 2048,
        "worker_cls": "rig_outputs.OutputsWorker",
        "additional_config": {"curve": "8b", "is_async": True},
    }
    llm = LLM(**ARGUMENTS | chosen)
    print("RESULT", json.dumps({"small": seconds_for(4, 300), "large": seconds_for(200, 200)}))
