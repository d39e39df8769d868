"""Many short requests through the real engine core and scheduler. The argument is how many."""

import sys
from pathlib import Path

from rig_engine import ARGUMENTS
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.v1.request import Request

WAVE = 100

engine = LLMEngine.from_engine_args(EngineArgs(**ARGUMENTS | {"block_size": 16, "num_gpu_blocks_override": 1024}))
core, total = engine.engine_core.engine_core, int(sys.argv[1])
sampling = SamplingParams(max_tokens=2, ignore_eos=True, detokenize=False)
for first in range(0, total, WAVE):
    for number in range(first, first + WAVE):
        prompt = [3 + number % 7] * 16 + [3 + number // 900**power % 900 for power in range(3)] * 6
        core.add_request(Request(f"request-{number}", prompt, sampling, None, block_hasher=core.request_block_hasher))
    while len(core.scheduler.requests) > WAVE:  # a queue that grew would pass for a leak
        core.step_fn()
    if (first + WAVE) % (total // 10) == 0:
        Path(f"tenth-{(first + WAVE) * 10 // total}").touch()
while core.scheduler.has_requests():
    core.step_fn()
