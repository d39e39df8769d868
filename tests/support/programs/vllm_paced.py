"""A mixed load with a rest in the middle. The argument is JSON: engine arguments that differ from the rig's."""

import json
import sys
import time

from rig_engine import ARGUMENTS
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

if __name__ == "__main__":
    chosen = json.loads(sys.argv[1])
    llm = LLM(**ARGUMENTS | {"max_num_seqs": 8} | chosen)
    began, adapter = time.monotonic(), LoRARequest("french", 1, ".") if chosen.get("enable_lora") else None
    for first in 0, 16:
        prompts = [{"prompt_token_ids": [3 + first + at] * (20 + 50 * at)} for at in range(16)]
        wanted = [SamplingParams(max_tokens=20 + 3 * at, ignore_eos=True, detokenize=False) for at in range(16)]
        llm.generate(prompts, wanted, use_tqdm=False, lora_request=adapter if first else None)
        time.sleep(1)
    llm.collective_rpc("save_truth")
    print("RESULT", json.dumps(time.monotonic() - began))
