"""An ordinary vLLM script. Its pool is too small, so it preempts, offloads and loads back."""

import json
import sys

from rig_engine import ARGUMENTS, OFFLOAD
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    options = {"buckets": [1, 2, 4], "truth": sys.argv[1], "step_ms": 2}
    llm = LLM(**ARGUMENTS, **OFFLOAD, num_gpu_blocks_override=34, additional_config=options)
    prompts = [{"prompt_token_ids": [3 + at] * (40 + 5 * at)} for at in range(6)]
    llm.sleep(level=0)  # so that the first batch is the same in every run
    llm.enqueue(prompts, SamplingParams(max_tokens=340, ignore_eos=True, detokenize=False), use_tqdm=False)
    llm.wake_up(tags=["scheduling"])
    results = llm.wait_for_completion(use_tqdm=False)
    llm.collective_rpc("save_truth")
    answers = {each.request_id: [len(each.prompt_token_ids), list(each.outputs[0].token_ids)] for each in results}
    print("RESULT", json.dumps(answers))
