"""What stops a V1 scheduler from running a request: its limits, and why it passes over one that it has room for."""

from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.engines.vllm.core.added_work import encoder_tokens
from otel_llm_inference.journal.events import GroupNeeds, LimitsDescribed


def describe(engine: str, scheduler: Any) -> LimitsDescribed:
    config, cache = scheduler.scheduler_config, scheduler.kv_cache_manager
    slots = getattr(scheduler, "max_num_active_reqs", None) or config.max_num_seqs
    budget = min(scheduler.max_num_scheduled_tokens, config.max_num_batched_tokens)
    managers = getattr(getattr(cache, "coordinator", None), "single_type_managers", ())
    managers = [each for each in managers if each.block_pool is cache.block_pool]
    limits = LimitsDescribed(
        engine,
        slots,
        budget,
        getattr(cache, "watermark_blocks", 0),
        bool(config.enable_chunked_prefill),
        config.policy == "fcfs",
        _chunk_tokens(scheduler, min(budget, config.long_prefill_token_threshold or budget)),
        [*map(_needs, managers)],
        sum(map(_caches_states, managers)),
    )
    launch.describe(limits)
    return limits


def _chunk_tokens(scheduler: Any, longest_chunk: int) -> int:
    """A Mamba state is cached at a block's end, so a chunk must stop there, unless no chunk can be that long."""
    if not getattr(scheduler, "need_mamba_block_aligned_split", False):
        return 0
    size: int = scheduler.cache_config.block_size
    return size if size <= longest_chunk else 0


def _is_a(manager: Any, kind: str) -> bool:
    return any(each.__name__ == kind for each in type(manager).__mro__)


def is_hybrid(scheduler: Any) -> bool:
    """Whether some layers keep a sliding window or a state in place of every token."""
    managers = getattr(getattr(scheduler.kv_cache_manager, "coordinator", None), "single_type_managers", ())
    return not all(_is_a(each, "FullAttentionManager") for each in managers)


def _caches_states(manager: Any) -> bool:
    is_aligned = getattr(manager, "mamba_cache_mode", None) == "align"  # as older releases have it
    return _is_a(manager, "MambaManager") and bool(getattr(manager, "prefix_caching", is_aligned))


def _needs(manager: Any) -> GroupNeeds:
    most = getattr(manager, "max_admission_blocks_per_request", None)  # a window's
    if _caches_states(manager) or _is_a(manager, "CircularBufferManager"):
        most = 1 + bool(getattr(manager, "has_prefill_checkpoint_blocks", False))
    return manager.block_size, most, getattr(manager, "num_speculative_blocks", 0)


def passed_over(scheduler: Any) -> Collection[Any]:
    """The waiting requests that it has skipped. It changes this collection in place."""
    found: Collection[Any] = getattr(scheduler, "deferred_waiting", getattr(scheduler, "skipped_waiting", ()))
    return found


def reasons_held(
    scheduler: Any, output: Any, limits: LimitsDescribed | None, skipped: Collection[Any], prefilling: set[str]
) -> dict[str, str]:
    """Why each skipped request, and each whose prefill stands half done, is not in this step."""
    found = _own_reasons(scheduler, skipped)
    standing = [*filter(None, map(scheduler.requests.get, prefilling - output.num_scheduled_tokens.keys()))]
    if limits and limits.chunk_tokens and limits.token_budget - output.total_num_scheduled_tokens < limits.chunk_tokens:
        found |= dict.fromkeys((each.request_id for each in standing), "token_budget")
    if with_inputs := [each for each in (*skipped, *standing) if getattr(each, "mm_features", None)]:
        room = _encoder_room(scheduler, output)
        for request in with_inputs:
            if request.request_id not in found and _next_input_tokens(scheduler, request) > room:
                found[request.request_id] = "token_budget"
    return found


def _own_reasons(scheduler: Any, requests: Collection[Any]) -> dict[str, str]:
    """A status outlasts its reason until the scheduler next has room to look at the request."""
    found: dict[str, str] = {}
    adapters: set[int] | None = None
    for request in requests:
        status, id = request.status.name, request.request_id
        if status == "WAITING_FOR_REMOTE_KVS":
            if id not in scheduler.finished_recving_kv_req_ids:
                found[id] = "kv_transfer"
        elif status == "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR":
            if isinstance(grammar := request.structured_output_request._grammar, Future) and not grammar.done():
                found[id] = "grammar"
        elif request.lora_request and scheduler.lora_config:
            if adapters is None:
                adapters = {each.lora_request.lora_int_id for each in scheduler.running if each.lora_request}
            if len(adapters) >= scheduler.lora_config.max_loras and request.lora_request.lora_int_id not in adapters:
                found[id] = "lora"
    return found


def _encoder_room(scheduler: Any, output: Any) -> int:
    """What the step has left of the encoder's budget and of its cache. The token budget sets the size of both."""
    inputs = output.scheduled_encoder_inputs.items()
    taken = sum(encoder_tokens(scheduler.requests[id], at) for id, each in inputs for at in each)
    left: int = scheduler.max_num_encoder_input_tokens - taken
    return min(left, getattr(scheduler.encoder_cache_manager, "num_freeable_slots", left))


def _next_input_tokens(scheduler: Any, request: Any) -> int:
    """Of the first input that its prefill has yet to pass, and that is still to be encoded."""
    cached = getattr(scheduler.encoder_cache_manager, "cached", ())
    for at, feature in enumerate(request.mm_features):
        end = feature.mm_position.offset + feature.mm_position.length
        if end > request.num_computed_tokens and feature.identifier not in cached:
            return encoder_tokens(request, at)
    return 0
