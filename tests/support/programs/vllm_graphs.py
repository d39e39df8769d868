"""Batches that shrink from six requests to one, and then a sleep and a wake."""

import sys

from rig_engine import ARGUMENTS
from vllm import LLM, SamplingParams

llm = LLM(**ARGUMENTS, worker_cls="rig_gpu.GraphWorker", additional_config={"truth": sys.argv[1]})
lengths = [SamplingParams(max_tokens=count, ignore_eos=True, detokenize=False) for count in (2, 2, 2, 5, 8, 8)]
llm.generate([{"prompt_token_ids": [5] * 9}] * 6, lengths, use_tqdm=False)
llm.collective_rpc("sleep")
llm.collective_rpc("wake_up")
llm.collective_rpc("capture_for_speculation")
llm.collective_rpc("save_truth")
