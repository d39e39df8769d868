"""Steps an overfull vLLM by hand, and halts once, so that its block tables can be held against Prometheus.

The last request comes when the others have ended, and repeats a prompt.
"""

import json
import sys
import time
from pathlib import Path

from rig_engine import ARGUMENTS, OFFLOAD
from vllm import LLM, SamplingParams

folder, (*names, repeater) = Path(sys.argv[1]), json.loads(sys.argv[2])
options = {"buckets": [1, 2, 4], "truth": str(folder), "step_ms": 3}
llm = LLM(**ARGUMENTS, **OFFLOAD, num_gpu_blocks_override=34, additional_config=options)
engine = llm.llm_engine
scheduler = engine.engine_core.engine_core.scheduler
cache = scheduler.kv_cache_manager
for at, name in enumerate(names):
    sampling = SamplingParams(max_tokens=340, ignore_eos=True, detokenize=False)
    engine.add_request(name, {"prompt_token_ids": [3 + at] * (40 + 15 * at)}, sampling)

while not any(request.num_preemptions for request in scheduler.requests.values()):
    engine.step()
for _ in range(10):
    engine.step()
state = {
    "held": {id: sum(map(len, cache.get_block_ids(id))) for id in scheduler.requests},
    "limit": cache.block_pool.num_gpu_blocks,
    "running": len(scheduler.running),
    "time": time.time(),
}
print("RESULT", json.dumps(state), flush=True)
while not (folder / "go-on").exists():
    time.sleep(0.05)

ended = []
while engine.has_unfinished_requests():
    ended += [output for output in engine.step() if output.finished]
sampling = SamplingParams(max_tokens=20, ignore_eos=True, detokenize=False)
engine.add_request(repeater, {"prompt_token_ids": ended[-1].prompt_token_ids}, sampling)
while engine.has_unfinished_requests():
    ended += [output for output in engine.step() if output.finished]
tokens = {
    "prompt": sum(len(output.prompt_token_ids) for output in ended),
    "cached": sum(output.num_cached_tokens for output in ended),
}
print("RESULT", json.dumps(tokens), flush=True)
llm.collective_rpc("save_truth")
