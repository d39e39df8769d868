"""The engine's settings, for the black box and `compare`. Only those named here: others can hold keys and addresses."""

from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.journal.events import AttributeValue, EngineDescribed

_SETTINGS = {
    "model_config": ("dtype", "quantization", "max_model_len", "enforce_eager", "seed"),
    "scheduler_config": (
        "max_num_seqs",
        "max_num_batched_tokens",
        "long_prefill_token_threshold",
        "enable_chunked_prefill",
        "async_scheduling",
        "policy",
    ),
    "cache_config": ("cache_dtype", "enable_prefix_caching", "gpu_memory_utilization", "kv_offloading_size"),
    "parallel_config": ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    "speculative_config": ("method", "num_speculative_tokens"),
    "compilation_config": ("cudagraph_mode",),
    "kv_transfer_config": ("kv_connector", "kv_role"),
    "lora_config": ("max_loras",),
}


def report_settings(engine: str, configs: Any) -> None:
    values: dict[str, AttributeValue] = {}
    for config, names in _SETTINGS.items():
        for name in names:
            if (value := getattr(getattr(configs, config, None), name, None)) is not None:
                values[name] = value if isinstance(value, int | float) else str(value)
    launch.describe(EngineDescribed(engine, "settings", values))
