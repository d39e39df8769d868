"""Two data-parallel ranks of a MoE model. The argument is JSON: options of the rig that differ."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from rig_engine import ARGUMENTS
from vllm import AsyncEngineArgs, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

MOE = {
    "hf_overrides": {"num_local_experts": 4},
    "worker_cls": "rig_lockstep.LockstepWorker",
    "data_parallel_size": 2,
    "disable_nccl_for_dp_synchronization": True,
    "enable_prefix_caching": False,
    "max_model_len": 4096,
}


async def main(chosen):
    options = {"truth": os.getcwd(), "step_ms": 40, "token_us": 200, "is_async": True} | chosen
    arguments = ARGUMENTS | MOE | {"additional_config": options, "async_scheduling": options["is_async"]}
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))

    async def generate(id, rank, prompt, outputs, others=None):
        """`others` are sent when it has so many tokens."""
        others, sent = dict(others or {}), []
        parameters = SamplingParams(max_tokens=outputs, ignore_eos=True, detokenize=False)
        async for each in engine.generate({"prompt_token_ids": [5] * prompt}, parameters, id, data_parallel_rank=rank):
            for due in [due for due in others if due <= len(each.outputs[0].token_ids)]:
                sent.append(asyncio.create_task(generate(*others.pop(due))))
        await asyncio.gather(*sent)

    async def arrive_at_an_idle_rank():
        long = asyncio.create_task(generate("ahead", 0, 4000, 5))
        await asyncio.sleep(0.2)
        await asyncio.gather(long, generate("behind", 1, 20, 5))

    beside = {30: ("long", 1, 4000, 10), 70: ("padded", 1, 200, 1), 90: ("medium", 1, 2000, 60)}
    await generate("chat", 0, 20, 170, beside)
    await asyncio.sleep(1.5)  # the wave ends
    await arrive_at_an_idle_rank()
    await engine.collective_rpc("save_truth")
    for journal in Path(os.environ["_OTEL_LLM_INFERENCE_LAUNCH"]).glob("*.journal"):
        subprocess.run(["cp", journal, "."], check=True)  # to close a copy here would drop our lock on it
    engine.shutdown()


if __name__ == "__main__":
    asyncio.run(main(json.loads(sys.argv[1])))
