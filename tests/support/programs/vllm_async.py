"""AsyncLLM with vLLM's own tracing on. Requests end in every way; then a batch of three kills the engine."""

import asyncio
import json
import sys

from opentelemetry import trace
from rig_engine import ARGUMENTS
from vllm import AsyncEngineArgs, SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM


async def main():
    engine = AsyncLLM.from_engine_args(
        AsyncEngineArgs(
            **ARGUMENTS,
            otlp_traces_endpoint=sys.argv[2],
            additional_config={"truth": sys.argv[1], "fatal_size": 3, "slow_id": "slow"},
        )
    )

    async def ask(name, tokens, length=40, **options):
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
        async for _ in engine.generate({"prompt_token_ids": [5] * length}, sampling, name, **options):
            pass

    async def converse(name, waits_for_output):
        """Three chunks of input. Return what the client was told."""
        sampling = SamplingParams(max_tokens=10, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA)
        told, answered = {"tokens": 0}, asyncio.Semaphore(0)

        async def chunks():
            for length in 50, 20, 7:
                yield StreamingInput(prompt={"prompt_token_ids": [9] * length})
                if waits_for_output:
                    await answered.acquire()

        async for answer in engine.generate(chunks(), sampling, name):
            told["tokens"] += len(answer.outputs[0].token_ids)
            if reason := answer.outputs[0].finish_reason:
                told["reason"] = reason
                answered.release()
        return told

    async def give_up_during_a_slow_step():
        asks = [asyncio.create_task(ask("slow", 4))]
        while not engine.output_processor.request_states:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.5)
        for name, flags in ("unseen", "01"), ("unseen-unsampled", "00"):
            headers = {"traceparent": f"00-{'ef' * 16}-{'cd' * 8}-{flags}"}
            asks.append(asyncio.create_task(ask(name, 4, trace_headers=headers)))
        await asyncio.sleep(0.5)
        for each in asks:
            each.cancel()
        await asyncio.gather(*asks, return_exceptions=True)

    with trace.get_tracer("app").start_as_current_span("caller"):
        await ask("in-span", 4)
        [refusal] = await asyncio.gather(ask("too-long", 4, 5000), return_exceptions=True)
    await ask("by-header", 4, trace_headers={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"})
    sessions = {name: await converse(name, name == "patient") for name in ("patient", "hasty")}
    await give_up_during_a_slow_step()
    await ask("score-job-7", 4)
    errors = await asyncio.gather(*(ask(f"doomed-{at}", 900) for at in range(3)), return_exceptions=True)
    errors = [type(error).__name__ for error in errors]
    print("RESULT", json.dumps({"errors": errors, "refusal": type(refusal).__name__, "sessions": sessions}))
    engine.shutdown()


if __name__ == "__main__":
    asyncio.run(main())
