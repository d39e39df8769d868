"""What keeps a V1 scheduler from admitting a request."""

from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.journal.events import LimitsDescribed


def describe_limits(engine: str, scheduler: Any) -> None:
    config = scheduler.scheduler_config
    slots = getattr(scheduler, "max_num_active_reqs", None) or config.max_num_seqs
    budget = min(scheduler.max_num_scheduled_tokens, config.max_num_batched_tokens)
    spare = getattr(scheduler.kv_cache_manager, "watermark_blocks", 0)
    splits = bool(config.enable_chunked_prefill)
    launch.describe(LimitsDescribed(engine, slots, budget, spare, splits, config.policy == "fcfs"))


def passed_over(scheduler: Any) -> Collection[Any]:
    """The waiting requests that it has skipped. It changes this collection in place."""
    found: Collection[Any] = getattr(scheduler, "deferred_waiting", getattr(scheduler, "skipped_waiting", ()))
    return found


def reasons(scheduler: Any, requests: Collection[Any]) -> dict[str, str]:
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
