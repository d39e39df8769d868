"""The configuration that SGLang publishes in each process, and the engine's name in all of them."""

import sys
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.journal.events import EngineDescribed, EngineSeen

_BATCHING = (
    "chunked_prefill_size",
    "enable_mixed_chunk",
    "prefill_max_requests",
    "prefill_decode_interval",
    "enable_prefill_delayer",
    "schedule_conservativeness",
)
_ORDER = "schedule_policy", "enable_priority_scheduling", "schedule_low_priority_values_first"
_POOL = "mem_fraction_static", "max_total_tokens"
# For the black box, `compare` and the report's advice. Only these: others can hold keys and addresses.
_SETTINGS = {
    "model": ("dtype", "quantization", "kv_cache_dtype", "context_length"),
    "schedule": (*_BATCHING, "disable_overlap_schedule", *_ORDER, *_POOL),
    "memory": ("disable_radix_cache", "radix_eviction_policy", "enable_hierarchical_cache", "hicache_size"),
    "lora": ("max_device_loras",),
    "parallel": ("tp_size", "dp_size", "attn_dp_size"),
    "spec": ("speculative_algorithm", "speculative_num_draft_tokens"),
}


def of(topic: str) -> Any:
    return getattr(sys.modules["sglang.srt.runtime_context"], f"get_{topic}")()


def introduce(ports: Any, rank: int = 0) -> str:
    """Record the engine of this data-parallel rank, and return its key."""
    instance, version = ports.instance_id, sys.modules["sglang"].__version__
    key = f"{instance}.{rank}" if rank else instance
    launch.describe(EngineSeen(key, instance, "sglang", version, str(of("serving").served_model_name), rank))
    return key


def ranks() -> tuple[int, int, int]:
    """A scheduler's data-parallel rank, its rank among those that run the same steps, and how many those are."""
    at = of("parallel")
    width = at.tp_size // at.attn_dp_size
    return at.dp_rank or 0, at.pp_rank * width + at.tp_rank % width, at.pp_size * width


def report_settings(engine: str, scheduler: Any) -> None:
    found = {name: getattr(of(topic), name, None) for topic, names in _SETTINGS.items() for name in names}
    found["max_running_requests"] = scheduler.max_running_requests  # the flag is only a wish, and is usually unset
    found["max_prefill_tokens"] = scheduler.max_prefill_tokens
    found["max_req_len"] = getattr(scheduler, "max_req_len", None)  # the context, or the pool if that is smaller
    if found["enable_hierarchical_cache"]:
        found["hicache_ratio"] = getattr(of("memory"), "hicache_ratio", None)
    values = {name: each if isinstance(each, int | float) else str(each) for name, each in found.items() if each}
    launch.describe(EngineDescribed(engine, "settings", values | {"pipeline_parallel_size": of("parallel").pp_size}))
    flag = getattr(sys.modules["sglang.srt.environ"].envs, "SGLANG_RUST_SERVER", None)
    if flag is not None and flag.get():
        launch.describe(EngineDescribed(engine, "server", {"front_end": "rust"}))
