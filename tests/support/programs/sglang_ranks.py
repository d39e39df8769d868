"""SGLang with the parallelism that the argument gives, and mixed steps. It is paused in the middle of its work."""

import asyncio
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import sglang
from rig_sglang_engine import ARGUMENTS
from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput


async def stream(at):
    prompt, sampling = random.Random(at).choices(range(3, 900), k=300), {"max_new_tokens": 40, "ignore_eos": True}
    async for chunk in await engine.async_generate(input_ids=prompt, sampling_params=sampling, stream=True):
        if at == 0 and chunk["meta_info"]["completion_tokens"] >= 15:
            is_under_way.set()
    return chunk["meta_info"]


async def pause():
    await is_under_way.wait()
    await engine.tokenizer_manager.pause_generation(PauseGenerationReqInput(mode="retract"))
    await asyncio.sleep(8)
    await engine.tokenizer_manager.continue_generation(ContinueGenerationReqInput())


async def play():
    return (await asyncio.gather(pause(), *map(stream, range(6))))[1:]


if __name__ == "__main__":
    engine = sglang.Engine(
        **ARGUMENTS,
        max_total_tokens=4096,
        chunked_prefill_size=128,
        enable_mixed_chunk=True,
        **json.loads(sys.argv[1]),
    )
    is_under_way = asyncio.Event()
    print("RESULT", json.dumps(engine.loop.run_until_complete(play())), flush=True)
    for journal in Path(os.environ["_OTEL_LLM_INFERENCE_LAUNCH"]).glob("*.journal"):
        subprocess.run(["cp", journal, "."], check=True)  # to close a copy here would drop our lock on it
