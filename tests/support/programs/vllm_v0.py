"""Overfills a V0 engine that swaps, then serves two callers from an asynchronous one."""

import asyncio
import json

from opentelemetry import trace
from rig_v0_engine import ARGUMENTS
from vllm import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams

tracer = trace.get_tracer("caller")


def prompt(token, length):
    return {"prompt_token_ids": [token] * length}


llm = LLM(**ARGUMENTS, num_gpu_blocks_override=14, preemption_mode="swap")
with tracer.start_as_current_span("offline"):
    params = [SamplingParams(max_tokens=30), SamplingParams(max_tokens=30), SamplingParams(max_tokens=20, n=2)]
    answers = llm.generate([prompt(20 + index, 20) for index in range(3)], params, use_tqdm=False)


async def serve():
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(**ARGUMENTS | {"served_model_name": "async"}))

    async def ask(id, length=10, headers=None):
        async for _ in engine.generate(prompt(5, length), SamplingParams(max_tokens=4), id, trace_headers=headers):
            pass

    with tracer.start_as_current_span("first"):
        await ask("traced")
    await ask("untraced")
    await ask("remote", headers={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"})
    await asyncio.gather(ask("too long", 500), return_exceptions=True)
    engine.shutdown_background_loop()


asyncio.run(serve())
worker = llm.llm_engine.model_executor.driver_worker.worker
truth = {
    "batches": worker.batches,
    "to_host": worker.swapped_out,
    "to_device": worker.swapped_in,
    "preemptions": llm.llm_engine.scheduler[0].num_cumulative_preemption,
    "block_bytes": worker.get_cache_block_size_bytes(),
    "output_tokens": sum(len(each.token_ids) for answer in answers for each in answer.outputs),
}
print("RESULT", json.dumps(truth))
