"""The real vllm-rbln plugin on stubs of the vendor's code. It resizes its cache, preempts and misses a bucket."""

import json
from pathlib import Path

import rebel
import wrapt
from vllm import LLM, SamplingParams

MODEL = str(Path(__file__).parents[1] / "rig/model")
RESIZED_BLOCKS = 7


# The plugin resizes its cache only when that is on the device, to a size that it measures there.
@wrapt.when_imported("vllm_rbln.v1.worker.utils")
def allow_resize(module):
    module.dynamic_kv_unsupported_reason = lambda config: None


@wrapt.when_imported("vllm_rbln.v1.worker.dynamic_kv_sizer")
def measure_device(module):
    module.DynamicKvSizer.compute_num_blocks = lambda sizer: RESIZED_BLOCKS


llm = LLM(
    MODEL,
    model_impl="vllm",
    load_format="dummy",
    skip_tokenizer_init=True,
    block_size=128,
    max_model_len=512,
    max_num_batched_tokens=64,
    max_num_seqs=4,
    async_scheduling=False,
    disable_log_stats=False,
    additional_config={
        "use_custom_sampler": False,
        "decode_batch_bucket_strategy": "manual",
        "decode_batch_bucket_manual_buckets": [1, 4],
    },
)
core = llm.llm_engine.engine_core.engine_core
runner = core.model_executor.driver_worker.worker.model_runner
truth = {"buckets": list(runner.bucketing_manager.decode_batch_buckets), "warmup_compiles": len(rebel.compiled)}
runner.bucketing_manager.decode_batch_buckets.insert(1, 2)  # a bucket that warm-up never saw

forwards, stage = [], runner.input_stager.stage


def stage_and_log(**inputs):
    staged = stage(**inputs)
    real, padded = list(inputs["input_ids"].shape), list(staged.input_ids.shape)
    forwards.append({"real": real, "padded": padded, "prefill": runner.is_prefill, "compiled": len(rebel.compiled)})
    return staged


runner.input_stager.stage = stage_and_log
prompts = [{"prompt_token_ids": [3 + at] * 250} for at in range(3)]
llm.generate(prompts, SamplingParams(max_tokens=12, ignore_eos=True, detokenize=False), use_tqdm=False)
truth |= {
    "compiles": rebel.compiled,
    "forwards": forwards,
    "cache": [list(each.shape) for each in runner.kv_caches],
    "cache_bytes": sum(each.numel() * each.element_size() for each in runner.kv_caches),
    "pool": core.scheduler.kv_cache_manager.block_pool.num_gpu_blocks,
    "classes": [type(each).__name__ for each in (core.scheduler, core.scheduler.kv_cache_manager)],
    "preemptions": next(each.value for each in llm.get_metrics() if each.name == "vllm:num_preemptions"),
}
print("RESULT", json.dumps(truth))
