"""A speculating engine that serves well, and then goes wrong in three ways. It waits for the file `go` in between."""

import json
import time
from pathlib import Path

from rig_engine import ARGUMENTS
from rig_outputs import END_OF_TURN, OVERFLOWING, PREDICTABLE, SURPRISING
from vllm import LLM, SamplingParams

CONTEXT = 512


def generate(kinds, prompt_tokens=20, **sampling):
    prompts = [{"prompt_token_ids": [kind] + [20 + at] * (prompt_tokens - 1)} for at, kind in enumerate(kinds)]
    answers = llm.generate(prompts, SamplingParams(detokenize=False, **sampling), use_tqdm=False)
    return [len(each.outputs[0].token_ids) for each in answers]


def counters():
    names = "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens", "corrupted_requests"
    return [sum(each.value for each in llm.get_metrics() if each.name == f"vllm:{name}") for name in names]


if __name__ == "__main__":
    chosen = {
        "max_model_len": CONTEXT,
        "dtype": "float16",
        "num_gpu_blocks_override": 100,
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3},
        "async_scheduling": False,
        "disable_log_stats": False,
        "worker_cls": "rig_outputs.OutputsWorker",
        "additional_config": {"step_ms": 5, "truth": "."},
    }
    llm, good = LLM(**ARGUMENTS | chosen), [PREDICTABLE]
    lengths = {
        "stopped": generate(good * 16, max_tokens=None, stop_token_ids=[END_OF_TURN]),
        "benchmark": generate(good * 2, max_tokens=CONTEXT - 20, ignore_eos=True),
        "minimum": generate(good * 2, max_tokens=CONTEXT - 20, min_tokens=CONTEXT - 20),
        "capped": generate(good * 4, max_tokens=300),
        "cut off": generate(good * 2, CONTEXT - 30, max_tokens=None),
    }
    print("HEALTHY", json.dumps(counters()), flush=True)
    while not Path("go").exists():
        time.sleep(0.05)
    generate(good * 3 + [OVERFLOWING] * 2, max_tokens=60)
    lengths["runaway"] = generate(good * 10, max_tokens=None)
    llm.collective_rpc("save_truth")
    last_good_step = len(json.loads(Path("truth-0.json").read_text())["batches"])
    generate([SURPRISING] * 12, max_tokens=120)
    llm.collective_rpc("save_truth")
    print("RESULT", json.dumps({"lengths": lengths, "counters": counters(), "last_good_step": last_good_step}))
