"""Fills vLLM's KV cache until it preempts. An optional argument names a folder for the worker's own log."""

import os
import sys

from rig_engine import ARGUMENTS
from vllm import LLM, SamplingParams

# 256 requests hold 9 blocks each, and all need a tenth in the same step. The pool has enough for 243.
SETTINGS = {
    "worker_cls": "padding_worker.PaddingWorker",
    "distributed_executor_backend": "mp",
    "block_size": 16,
    "num_gpu_blocks_override": 2440,
    "max_num_batched_tokens": 65536,
    "enable_prefix_caching": False,
}
REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 260, 140, 12

if __name__ == "__main__":
    # The scheduler stays in this process, so every run has the same batches. The worker has its own.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    llm = LLM(**ARGUMENTS | SETTINGS, additional_config={"truth": sys.argv[1] if sys.argv[1:] else None})
    prompts = [{"prompt_token_ids": [3 + at] * PROMPT_TOKENS} for at in range(REQUESTS)]
    llm.generate(prompts, SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True, detokenize=False), use_tqdm=False)
    llm.collective_rpc("save_truth")
