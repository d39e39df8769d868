"""The settings that vLLM has resolved, for the black box, `compare` and the report's advice."""

from typing import Any

from otel_llm_inference.engines.vllm.core.results import counts_nans
from otel_llm_inference.journal.events import AttributeValue

# Only these are reported, since others can hold keys and addresses.
_SETTINGS = {
    "model_config": ("dtype", "quantization", "max_model_len", "max_logprobs", "enforce_eager", "seed"),
    "scheduler_config": (
        "max_num_seqs",
        "max_num_active_seqs",
        "max_num_batched_tokens",
        "max_num_scheduled_tokens",
        "long_prefill_token_threshold",
        "enable_chunked_prefill",
        "scheduler_reserve_full_isl",
        "async_scheduling",
        "policy",
    ),
    "cache_config": (
        "cache_dtype",
        "enable_prefix_caching",
        "gpu_memory_utilization",
        "kv_cache_memory_bytes",
        "num_gpu_blocks_override",
        "kv_offloading_size",
        "prefix_match_unit",
    ),
    "parallel_config": ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    "speculative_config": ("method", "num_speculative_tokens"),
    "compilation_config": ("cudagraph_mode",),
    "kv_transfer_config": ("kv_connector", "kv_role"),
    "lora_config": ("max_loras",),
}
# These are reported only where they differ from the value here, which nearly every engine has.
_UNUSUAL: dict[str, dict[str, object]] = {
    "scheduler_config": {
        "long_prefill_token_threshold_adaptive": False,
        "watermark": 0,
        "prefill_schedule_interval": 1,
        "cache_aware_admission_window": 0,
        "async_scheduling_depth": 2,
        "stream_interval": 1,
    },
    "cache_config": {"prefix_cache_retention_interval": 0},
}
_DRAFTS_BY_BATCH = "num_speculative_tokens_per_batch_size"  # advice names it only to a release that has it
_GRAPH_LIMIT = "max_decode_cudagraph_capture_requests"


def settings_of(configs: Any) -> dict[str, AttributeValue]:
    values: dict[str, AttributeValue] = {}
    for config, names in _SETTINGS.items():
        for name, usual in (dict.fromkeys(names) | _UNUSUAL.get(config, {})).items():
            if (value := getattr(getattr(configs, config, None), name, None)) not in (None, usual):
                values[name] = value if isinstance(value, int | float) else str(value)
    # In recent releases the setting stays None by default, and the share depends on how the cache is sized.
    if share := getattr(configs.cache_config, "resolved_gpu_memory_utilization", None):
        values["gpu_memory_utilization"] = share
    # Only the newer model runner of recent releases has this limit, so its presence says which flags size the graphs.
    graphs = getattr(configs, "compilation_config", None)
    if hasattr(graphs, _GRAPH_LIMIT) and getattr(configs, "use_v2_model_runner", True):
        values[_GRAPH_LIMIT] = getattr(graphs, _GRAPH_LIMIT) or "auto"
    if hasattr(drafts := getattr(configs, "speculative_config", None), _DRAFTS_BY_BATCH):
        values[_DRAFTS_BY_BATCH] = str(getattr(drafts, _DRAFTS_BY_BATCH) or "unset")
    if counts_nans():
        values["compute_nans_in_logits"] = True
    return values
