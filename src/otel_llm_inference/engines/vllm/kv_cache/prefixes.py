"""A V1 scheduler's prefix cache: the hashes that its requests already carry, and where their hits come from."""

from typing import Any

from otel_llm_inference.capture.scheduler import digests
from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder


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
    is_wanted = recorder.describe_prefixes(size, "lru" if is_known else None)
    return (size, size // getattr(pool, "hash_block_size", size)) if is_wanted else None


def record(recorder: SchedulerRecorder, request: Any, size: int, stride: int, is_output: bool) -> None:
    in_prompt = request.num_prompt_tokens // size
    first, end = (in_prompt, None) if is_output else (0, in_prompt * stride)
    found = digests.of_hashes(request.block_hashes[(first + 1) * stride - 1 : end : stride])
    recorder.hashed(request.request_id, first, found, None if is_output else _hit_limit(request))


def _hit_limit(request: Any) -> int | None:
    """Earlier releases read all of the cache or none."""
    return (
        0 if getattr(request, "skip_reading_prefix_cache", False) else getattr(request, "prefix_cache_hit_limit", None)
    )


def loaded_tokens(request: Any, cached_tokens: int) -> int:
    """Of a prompt that is loaded whole, the last token is computed all the same."""
    stats = getattr(request, "prefill_stats", None)
    return max(0, cached_tokens - stats.num_local_cached_tokens) if stats and stats.num_external_cached_tokens else 0
