"""A two-layer Llama with seeded weights in the CPU build of vLLM. Requests join late, and one is preempted."""

import json
import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    engine = LLM(
        sys.argv[1],
        load_format="dummy",
        enforce_eager=True,
        skip_tokenizer_init=True,
        dtype="float32",
        block_size=32,
        max_model_len=128,
        max_num_batched_tokens=128,
        max_num_seqs=4,
        kv_cache_memory_bytes=1 << 24,
        num_gpu_blocks_override=7,
        distributed_executor_backend="uni",
    ).llm_engine
    # The weights are so small that only a penalty keeps a request from repeating its last token.
    sampling = SamplingParams(max_tokens=40, temperature=0, repetition_penalty=2, ignore_eos=True, detokenize=False)
    tokens, step = {}, 0
    while step < 9 or engine.has_unfinished_requests():
        if step in (0, 3, 8):
            engine.add_request(f"r{step}", {"prompt_token_ids": list(range(3 + step, 43 + step))}, sampling)
        tokens |= {output.request_id: list(output.outputs[0].token_ids) for output in engine.step()}
        step += 1
    print("RESULT", json.dumps(tokens))
