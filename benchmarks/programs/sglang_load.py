"""SGLang under load, in its overlapped loop: the model is skipped, and a stand-in device takes 10 ms a step."""

import asyncio
import sys
from pathlib import Path

import rounds
import sglang

MODEL = Path(__file__).parents[2] / "tests/support/rig/model"


async def keep_full(batch, seconds):
    meter = rounds.Meter(seconds)

    async def client(tokens):
        while True:
            name, prompt = rounds.new_request()
            sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
            await engine.async_generate(input_ids=prompt, sampling_params=sampling, rid=name)
            if not meter.goes_on(tokens):
                return
            tokens = rounds.OUTPUT_TOKENS

    await asyncio.gather(*map(client, rounds.first_lengths(batch)))
    return meter.result()


if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=str(MODEL),
        load_format="dummy",
        skip_tokenizer_init=True,
        device="cpu",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        max_total_tokens=1 << 17,
        max_running_requests=512,
        page_size=int(sys.argv[1]),
    )
    engine.loop.run_until_complete(keep_full(8, 1))  # the first requests are slow, and leave the scheduler idle
    scheduler = engine.get_all_child_pids()[0]
    rounds.serve_orders(lambda **order: engine.loop.run_until_complete(keep_full(**order)), scheduler)
