"""A V1 scheduler's prefix cache: the hashes that its requests already carry, and where their hits come from."""

from typing import Any

from otel_llm_inference.capture.scheduler import digests, samples
from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder
from otel_llm_inference.journal.events import PrefixCacheDescribed


def describe(scheduler: Any, recorder: SchedulerRecorder) -> tuple[int, int] | None:
    """The tokens and the hashes of the smallest stretch that can be hit, if digests are wanted."""
    manager = scheduler.kv_cache_manager
    if not manager.enable_caching or not (groups := manager.coordinator.single_type_managers):
        return None
    size = getattr(scheduler, "block_size", None) or groups[0].block_size
    pool = manager.block_pool
    # Other layers evict in other orders. Without `prepend_n`, blocks that hold nothing also wait their turn.
    is_known = [type(each).__name__ for each in groups] == ["FullAttentionManager"] and hasattr(
        pool.free_block_queue, "prepend_n"
    )
    described = PrefixCacheDescribed(recorder.engine, size, "lru" if is_known else None)
    _describe_checkpoints(described, manager.coordinator)
    return (size, size // getattr(pool, "hash_block_size", size)) if recorder.describe_prefixes(described) else None


def _describe_checkpoints(described: PrefixCacheDescribed, coordinator: Any) -> None:
    kinds = {kind.__name__ for each in coordinator.single_type_managers for kind in type(each).__mro__}
    described.has_full_attention = "FullAttentionManager" in kinds
    if "MambaManager" in kinds:  # whatever the retention, it has a state only where a chunk of a prefill ended
        described.checkpoint = "state"
    elif kinds & {"SlidingWindowManager", "ChunkedLocalAttentionManager"}:
        interval = getattr(coordinator, "retention_interval", None) if "SlidingWindowManager" in kinds else None
        described.checkpoint = "window"
        described.checkpoint_tokens = described.block_tokens if interval is None else interval


def record(recorder: SchedulerRecorder, request: Any, size: int, stride: int, is_output: bool) -> None:
    in_prompt = request.num_prompt_tokens // size
    first, end = (in_prompt, None) if is_output else (0, in_prompt * stride)
    found = digests.of_hashes(request.block_hashes[(first + 1) * stride - 1 : end : stride])
    if is_output:
        recorder.hashed(request.request_id, first, found)
    else:
        matched = getattr(request, "shared_prefix_boundary", None)
        recorder.hashed(request.request_id, first, found, _hit_limit(request), matched, sample(request))


def sample(request: Any) -> list[int]:
    """Only where equal tokens mean equal KV: under one salt and adapter, and after the last image or other input."""
    if request.prompt_token_ids is None or getattr(request, "prompt_embeds", None) is not None:
        return []
    salt, adapter = getattr(request, "cache_salt", None), request.lora_request and request.lora_request.lora_name
    features = getattr(request, "mm_features", None) or ()
    places = [each.mm_position for each in features] or getattr(request, "mm_positions", None) or ()
    first = max((each.offset + each.length for each in places), default=0)
    return samples.of_prompt(request.prompt_token_ids, repr((salt, adapter)) if salt or adapter else "", first)


def _hit_limit(request: Any) -> int | None:
    """Earlier releases read all of the cache or none."""
    return (
        0 if getattr(request, "skip_reading_prefix_cache", False) else getattr(request, "prefix_cache_hit_limit", None)
    )


def loaded_tokens(request: Any, cached_tokens: int) -> int:
    """Of a prompt that is loaded whole, the last token is computed all the same."""
    stats = getattr(request, "prefill_stats", None)
    return max(0, cached_tokens - stats.num_local_cached_tokens) if stats and stats.num_external_cached_tokens else 0
