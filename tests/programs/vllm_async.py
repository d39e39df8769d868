"""AsyncLLM with vLLM's own tracing on. One request succeeds; then a batch of three kills the engine."""

import asyncio
import json
import os
import sys

from opentelemetry import trace
from rig_engine import ARGUMENTS
from vllm import AsyncEngineArgs, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM


async def main():
    engine = AsyncLLM.from_engine_args(
        AsyncEngineArgs(
            **ARGUMENTS,
            otlp_traces_endpoint=os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"],
            additional_config={"truth": sys.argv[1], "fatal_size": 3},
        )
    )

    async def ask(name, tokens, **options):
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
        async for _ in engine.generate({"prompt_token_ids": [5] * 40}, sampling, name, **options):
            pass

    with trace.get_tracer("app").start_as_current_span("caller"):
        await ask("in-span", 4)
    await ask("by-header", 4, trace_headers={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"})
    errors = await asyncio.gather(*(ask(f"doomed-{at}", 900) for at in range(3)), return_exceptions=True)
    print("RESULT", json.dumps([type(error).__name__ for error in errors]))
    engine.shutdown()


if __name__ == "__main__":
    asyncio.run(main())
