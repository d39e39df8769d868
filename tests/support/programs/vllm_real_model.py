"""A two-layer Llama with seeded weights, compiled by Inductor in the CPU build of vLLM."""

import json
import sys

from vllm import LLM, SamplingParams


def inspect_worker(worker):
    from vllm.compilation.counter import compilation_counter

    tensors = worker.model_runner.kv_caches
    return {
        "counters": vars(compilation_counter),
        "kv_shapes": [list(tensor.shape) for tensor in tensors],
        "kv_bytes": sum(tensor.nbytes for tensor in tensors),
    }


if __name__ == "__main__":
    llm = LLM(
        sys.argv[1],
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="float32",
        block_size=32,
        max_model_len=256,
        max_num_batched_tokens=256,
        max_num_seqs=4,
        kv_cache_memory_bytes=1 << 24,
        num_gpu_blocks_override=9,
        distributed_executor_backend="uni",
    )
    prompts = [{"prompt_token_ids": list(range(3 + at, 43 + at))} for at in range(3)]
    sampling = SamplingParams(max_tokens=60, temperature=0, ignore_eos=True, detokenize=False)
    tokens = [list(each.outputs[0].token_ids) for each in llm.generate(prompts, sampling, use_tqdm=False)]
    print("RESULT", json.dumps({"tokens": tokens, **llm.collective_rpc(inspect_worker)[0]}))
