"""AsyncLLM with late arrivals, an abort, a stop string, chunks and preemptions, until a batch of six kills it."""

import asyncio
import json
import sys

from opentelemetry import trace
from rig_engine import ARGUMENTS, model_with_tokenizer
from vllm import AsyncEngineArgs, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM


async def main(folder):
    arguments = ARGUMENTS | model_with_tokenizer(folder) | {"max_num_batched_tokens": 64, "max_num_seqs": 8}
    engine = AsyncLLM.from_engine_args(
        AsyncEngineArgs(
            **arguments | {"max_model_len": 320},
            num_gpu_blocks_override=13,
            async_scheduling=True,
            worker_cls="rig_inputs.InputsWorker",
            additional_config={"truth": folder, "fatal_size": 6, "step_ms": 4},
        )
    )
    reasons, late = {}, []

    async def ask(name, prompt, tokens, at_tenth=None, trace_headers=None, **sampling):
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, **{"temperature": 0} | sampling)
        async for output in engine.generate({"prompt_token_ids": prompt}, sampling, name, trace_headers=trace_headers):
            reasons[name] = output.outputs[0].finish_reason
            if at_tenth and len(output.outputs[0].token_ids) >= 10:
                late.append(asyncio.create_task(at_tenth))
                at_tenth = None

    with trace.get_tracer("app").start_as_current_span("caller"):
        await ask("in-span", [5] * 40, 4)
    await ask("by-header", [5] * 40, 4, trace_headers={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"})
    await asyncio.gather(
        ask("stopped", [6] * 20, 200, stop=["w40"], at_tenth=ask("late", list(range(100, 200)), 120)),
        ask("aborted", [7] * 30, 280, at_tenth=engine.abort("aborted")),
        ask("long", [8] * 70, 130),
        ask("sampled", [9] * 10, 150, temperature=0.7),
    )
    await asyncio.gather(*late)
    await asyncio.gather(*(ask(f"doomed-{at}", [10 + at] * 12, 200) for at in range(6)), return_exceptions=True)
    print("RESULT", json.dumps(reasons))
    engine.shutdown()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
