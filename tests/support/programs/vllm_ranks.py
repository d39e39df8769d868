"""Many ranks behind one front end. The argument is JSON: engine arguments that differ from the rig's."""

import asyncio
import json
import os
import sys

from rig_engine import ARGUMENTS
from vllm import AsyncEngineArgs, SamplingParams, envs
from vllm.v1.engine.async_llm import AsyncLLM


async def main(chosen):
    options = {"truth": os.getcwd(), "buckets": [1, 2, 4], "compile_seconds": 0, "step_ms": 5, "slow_rank": 1}
    fixed = {"worker_cls": "rig_ranks.RankWorker", "additional_config": options, "fail_on_environ_validation": True}
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**ARGUMENTS | fixed | chosen))

    async def generate(number):
        parameters = SamplingParams(max_tokens=40, ignore_eos=True, detokenize=False)
        rank = number % chosen.get("data_parallel_size", 1)
        prompt = {"prompt_token_ids": [3 + number] * (20 + number)}
        outputs = [each async for each in engine.generate(prompt, parameters, str(number), data_parallel_rank=rank)]
        return list(outputs[-1].outputs[0].token_ids)

    answers = await asyncio.gather(*map(generate, range(4)))
    await engine.collective_rpc("save_truth")  # a slow rank catches up
    engine.shutdown()
    factors = {name: str(value) for name, value in envs.compile_factors().items()}
    print("RESULT", json.dumps({"answers": answers, "compile_factors": factors}))


if __name__ == "__main__":
    asyncio.run(main(json.loads(sys.argv[1])))
