"""SGLang with two ranks of data-parallel attention. One prefills a long prompt while the other decodes."""

import asyncio
from pathlib import Path

import sglang


async def generate(id, rank, prompt, outputs):
    sampling, beside = {"max_new_tokens": outputs, "ignore_eos": True}, None
    chunks = await engine.async_generate(
        input_ids=[5 + rank] * prompt, sampling_params=sampling, stream=True, rid=id, routed_dp_rank=rank
    )
    async for chunk in chunks:
        if beside is None and chunk["meta_info"]["completion_tokens"] >= 30:
            beside = asyncio.create_task(generate("long", 1, 2000, 5))
    if beside is not None:
        await beside


if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=str(Path(__file__).parents[1] / "rig/model"),
        load_format="dummy",
        skip_tokenizer_init=True,
        device="cpu",
        dtype="float32",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        max_total_tokens=4096,
        chunked_prefill_size=4096,
        tp_size=2,
        attn_dp_size=2,
    )
    engine.loop.run_until_complete(generate("chat", 0, 20, 80))
