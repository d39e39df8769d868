"""SGLang's offline engine in its normal loop, with pages of one token. The arguments are its pool and its scenes."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import sglang
from opentelemetry import trace
from sglang.srt.server_args import ServerArgs

MODEL = Path(__file__).parents[1] / "rig/model"
answers = {}


def tokens(seed, count):
    return random.Random(seed).choices(range(3, 900), k=count)


async def ask(name, prompt, most, options=None, **sampling):
    answer = await engine.async_generate(
        input_ids=prompt,
        sampling_params={"max_new_tokens": most, "temperature": 0, **sampling},
        rid=name,
        **options or {},
    )
    answers[name] = answer["meta_info"]
    return answer["output_ids"]


async def chats():
    """Twelve conversations with one system prompt take turns at random, and outgrow the pool."""
    histories, draw = [tokens("system", 41) for _ in range(12)], random.Random(0)
    for turn in range(70):
        history = histories[draw.randrange(12)]
        history += tokens(turn, draw.randint(15, 50))
        history += await ask(f"chat-{turn}", history, 4, ignore_eos=True)


async def crowd():
    await asyncio.gather(*(ask(f"crowd-{at}", tokens(f"crowd {at}", 70 + at), 150) for at in range(12)))


async def costly():
    for name in "album", "album-again":
        await ask(name, tokens(name, 20), 2)
    await ask("ranked", tokens("ranked", 20), 2, {"return_logprob": True, "top_logprobs_num": 5})
    await ask("penalised", tokens("penalised", 20), 2, frequency_penalty=0.5)


async def singles():
    with trace.get_tracer("caller").start_as_current_span("caller"):
        await ask("traced", tokens("traced", 300), 3)
    await ask("again", tokens("traced", 300), 3)
    await ask("scored", tokens("traced", 300), 3, {"return_logprob": True, "logprob_start_len": 70})
    while not (await engine.tokenizer_manager.flush_cache()).success:  # it refuses until it has been idle
        await asyncio.sleep(0.05)
    await ask("flushed", tokens("traced", 300), 3)
    with contextlib.suppress(ValueError):
        await ask("too-long", tokens("long", 5000), 1)
    endless = {"max_new_tokens": 800, "ignore_eos": True}
    async for chunk in await engine.async_generate(input_ids=[5], sampling_params=endless, rid="aborted", stream=True):
        engine.tokenizer_manager.abort_request("aborted")
        answers["aborted"] = chunk["meta_info"]


if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=str(MODEL),
        load_format="dummy",
        skip_tokenizer_init=True,
        device="cpu",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        disable_overlap_schedule=True,
        max_total_tokens=int(sys.argv[1]),
        chunked_prefill_size=256,
        radix_eviction_policy=os.environ.get("EVICTION_POLICY", "lru"),
        schedule_conservativeness=0.3,
    )
    for scene in sys.argv[2:]:
        engine.loop.run_until_complete(globals()[scene]())
    for journal in Path(os.environ["_OTEL_LLM_INFERENCE_LAUNCH"]).glob("*.journal"):
        # If this process closed a copy of its own journal's descriptor, it would lose its lock and be taken for dead.
        subprocess.run(["cp", journal, "."], check=True)
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    Path("flags.json").write_text(json.dumps(list(parser._option_string_actions)))
    print("RESULT", json.dumps(answers), flush=True)
    engine.shutdown()
