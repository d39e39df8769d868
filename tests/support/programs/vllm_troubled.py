"""Two workers. The engine is paused with requests waiting; then a rank compiles, hangs and is killed."""

import sys
import time

from rig_engine import ARGUMENTS, model_with_tokenizer
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    options = {"truth": sys.argv[1], "hang_at": 5, "kill_at": 40, "buckets": [1], "compile_seconds": 3}
    arguments = ARGUMENTS | model_with_tokenizer(sys.argv[1]) | {"distributed_executor_backend": "mp"}
    llm = LLM(**arguments, tensor_parallel_size=2, additional_config=options)
    llm.sleep(level=0)
    prompts = ["SECRETMARKER " + "w777 " * length for length in (29, 69)]
    llm.enqueue(prompts, SamplingParams(max_tokens=100, ignore_eos=True), use_tqdm=False)
    time.sleep(3)
    llm.wake_up(tags=["scheduling"])
    llm.wait_for_completion(use_tqdm=False)
