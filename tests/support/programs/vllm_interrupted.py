"""Two engines in turn: one in this process, given odd request ids, and one that runs until it is interrupted."""

import json
import os

from rig_engine import ARGUMENTS
from vllm import LLM, SamplingParams

IDS = ["x" * 1_000_000, "lone \ud800 surrogate", "\x1b[2J\n", "again", "again"]
PROMPT = {"prompt_token_ids": [5] * 10}


def sampling(tokens):
    return SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    engine = LLM(**ARGUMENTS, num_gpu_blocks_override=40).llm_engine
    for id in IDS:
        engine.add_request(id, PROMPT, sampling(5))
    answers = []
    while engine.has_unfinished_requests():
        answers += [list(output.outputs[0].token_ids) for output in engine.step() if output.finished]
    engine.engine_core.shutdown()

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    llm = LLM(**ARGUMENTS, num_gpu_blocks_override=50, additional_config={"step_ms": 100})
    answers.append(list(llm.generate(PROMPT, sampling(5), use_tqdm=False)[0].outputs[0].token_ids))
    print("RESULT", json.dumps(answers), flush=True)
    llm.generate(PROMPT, sampling(1000), use_tqdm=False)
