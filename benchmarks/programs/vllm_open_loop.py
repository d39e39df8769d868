"""Sends a load to vLLM at some multiples of its rate, and writes what the client saw of each.

The argument is JSON: the `engine` arguments, the `load`, its `pace`, and `outputs`, which pairs multiples with files.
"""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

import numpy
from open_loads import requests_of
from vllm import AsyncEngineArgs, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM


def process_id(worker):
    return os.getpid()


def seconds_without_cpu(pid):
    """How long the main thread has been ready to run while other threads had the cores."""
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9


async def send(engine, name, request, due):
    sampling = SamplingParams(max_tokens=request.output_tokens, temperature=0, ignore_eos=True, detokenize=False)
    sent, first = time.monotonic(), None
    async for _ in engine.generate({"prompt_token_ids": request.prompt}, sampling, name):
        first = first or time.monotonic()
    end = time.monotonic()
    tpot = (end - first) / (request.output_tokens - 1)
    return {"ttft": first - sent, "tpot": tpot, "duration": end - sent, "lateness": sent - due}


async def run(engine, core, requests, factor):
    began, waited, tasks = time.monotonic(), seconds_without_cpu(core), []
    for at, request in enumerate(requests):
        due = began + request.arrival / factor
        await asyncio.sleep(due - time.monotonic())
        tasks.append(asyncio.create_task(send(engine, f"{factor}-{at}", request, due)))
    rows = await asyncio.gather(*tasks)
    seconds = time.monotonic() - began
    seen = {
        name: {f"p{percent}": numpy.percentile([row[name] for row in rows], percent) for percent in (50, 95)}
        for name in rows[0]
    }
    starved = (seconds_without_cpu(core) - waited) / seconds
    return seen | {"requests": len(rows), "seconds": seconds, "share_without_cpu": starved}


async def main(engine, load, pace, outputs):
    requests, engine = requests_of(load, pace), AsyncLLM.from_engine_args(AsyncEngineArgs(**engine))
    (core,) = await engine.collective_rpc(process_id)
    for factor, path in outputs:
        print("LOAD", factor, flush=True)
        Path(path).write_text(json.dumps(await run(engine, core, requests, factor)))
        await engine.reset_prefix_cache()
    engine.shutdown()


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
