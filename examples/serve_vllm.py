"""An ordinary vLLM script, which knows nothing of OpenTelemetry. Its KV cache is small enough to run out."""

from vllm import LLM, SamplingParams

TOPICS = ["the tides", "bread", "prime numbers", "volcanoes", "chess", "sleep"]

if __name__ == "__main__":
    llm = LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        dtype="float32",
        block_size=32,
        kv_cache_memory_bytes=30 << 20,
        max_model_len=256,
        max_num_batched_tokens=256,
        max_num_seqs=8,
    )
    chats = [[{"role": "user", "content": f"Explain {topic} in detail."}] for topic in TOPICS]
    for answer in llm.chat(chats, SamplingParams(temperature=0, max_tokens=120)):
        print(answer.outputs[0].text.partition(". ")[0].strip()[:100])
