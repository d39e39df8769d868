"""The readers that run for each step or request.

The extension has a twin of each, which does the ordinary calls itself and hands the others to these.
"""

import time
from contextvars import Token
from itertools import compress
from operator import attrgetter
from typing import Any

from otel_llm_inference import launch, native
from otel_llm_inference.capture import place
from otel_llm_inference.capture.scheduler import digests, samples, table_listing
from otel_llm_inference.capture.worker.execution import WorkerSteps
from otel_llm_inference.engines.vllm.core import disaggregation
from otel_llm_inference.engines.vllm.core.watch import Watch
from otel_llm_inference.engines.vllm.kv_cache import pool
from otel_llm_inference.engines.vllm.kv_cache.cache import CacheWatch
from otel_llm_inference.journal import events
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hot import ById

watches: ById[Watch] = ById()  # by scheduler
workers: ById[WorkerSteps] = ById()
_update_guard, _abort_guard = guard("vllm.scheduler.update"), guard("vllm.scheduler.abort")
_sample_guard = guard("vllm.worker.sample")  # without that hook, nothing later would end a step
_new_tokens, _request_id = attrgetter("new_token_ids"), attrgetter("request_id")
_Entered = tuple[WorkerSteps, Token[place.Place]]


def watch_of(scheduler: Any) -> Watch:
    """Not made in the scheduler's own constructor: a subclass may replace its cache manager afterwards."""
    return watches.get(id(scheduler)) or watches.attach(scheduler, Watch(scheduler))


def _is_steady(watch: Watch) -> bool:
    """Nothing has changed that the call's own result does not show."""
    if watch.needs_review or watch.ended or (cache := watch.cache) is None or cache.has_connector:
        return False
    if cache.freed or cache.pool.suspects or len(cache.first_table) != len(cache.holders):
        return False
    return time.monotonic_ns() < watch.next_fill and launch.epoch() == watch.epoch


def added(_: object, scheduler: Any, request: Any, result: Any, error: BaseException | None) -> None:
    watch = watch_of(scheduler)
    try:
        # Else it is more input for a live one.
        if scheduler.requests.get(request.request_id) is request and not disaggregation.is_lease_release(request):
            is_pooling = getattr(request, "pooling_params", None) is not None
            operation, most = ("embeddings", None) if is_pooling else ("text_completion", request.max_tokens)
            if is_session := bool(getattr(request, "resumable", False)):
                watch.has_had_sessions = watch.needs_review = True
            priority = getattr(request, "priority", 0) or None
            sampling = request.sampling_params
            ending = (False, 0) if is_pooling else (bool(sampling.ignore_eos), int(sampling.min_tokens))
            watch.queued(request.request_id, operation, request.num_prompt_tokens, most, is_session, priority, *ending)
            if not is_pooling:
                watch.note_sampling(scheduler, request)
            if half := disaggregation.split(watch.engine, scheduler, request):
                watch.unwritten.append(half)
        watch.count_queues(scheduler)
    finally:
        watch.flush()


def freeing(scheduler: Any, request: Any) -> bool | None:
    """Its caller's hook records the end. If that may be off, this one goes on to do so."""
    if request.request_id is not None:
        watch_of(scheduler).ended.append(request)
    return None if _update_guard.state == _abort_guard.state == "active" else True


def scheduled(began: int, scheduler: Any, first: Any, output: Any, error: BaseException | None) -> None:
    if error is not None:
        return
    watch, tokens = watch_of(scheduler), output.num_scheduled_tokens
    is_steady = tokens and not output.scheduled_new_reqs and _is_steady(watch)
    prefills = {} if is_steady and not watch.prefilling else watch.admit(scheduler, output)
    if tokens:
        prefill = sum(prefills.values())
        watch.step_scheduled(tokens, prefill, output.total_num_scheduled_tokens - prefill, began, prefills)
        if prefills and output.scheduled_encoder_inputs:
            watch.note_encoded(scheduler, output)
    else:
        watch.nothing_scheduled()
    if watch.passed_over or watch.held or (watch.prefilling and not watch.prefilling <= tokens.keys()):
        watch.note_held(scheduler, output)
    if is_steady and not any(output.scheduled_cached_reqs.new_block_ids):
        watch.flush()
    else:
        watch.review(scheduler, output)


def updated(began: int, scheduler: Any, step: Any, by_client: Any, error: BaseException | None) -> None:
    watch = watch_of(scheduler)
    try:
        if error is None and (batch := step.num_scheduled_tokens):
            outputs: list[Any] = []
            for each_client in by_client.values():
                outputs += each_client.outputs
            counts = [*map(len, map(_new_tokens, outputs))]
            is_everyone = len(counts) == len(batch) and all(counts)
            without = [] if is_everyone else [*(batch.keys() - map(_request_id, compress(outputs, counts)))]
            watch.step_completed(sum(counts), without, began)
    finally:
        if _is_steady(watch):
            watch.flush()
        else:
            watch.review(scheduler)


def begin_step(wrapper: Any, output: Any) -> _Entered | None:
    steps = workers.get(id(wrapper.worker))
    if steps is None or not (tokens := output.total_num_scheduled_tokens):
        return None
    steps.begin(tokens)
    return steps, steps.enter()


def executed(entered: _Entered, wrapper: Any, output: Any, result: Any, error: BaseException | None) -> None:
    """With no result, the step goes on in `sample_tokens`."""
    entered[0].leave(entered[1], result is not None or _sample_guard.state is None or _sample_guard.stopped, error)


def resume_step(worker: Any, grammar: Any) -> _Entered | None:
    steps = workers.get(id(worker))
    if steps is None or not steps.is_open or place.current.get() is steps:  # called by `execute_model`
        return None
    return steps, steps.enter()


def sampled(entered: _Entered, worker: Any, grammar: Any, result: Any, error: BaseException | None) -> None:
    entered[0].leave(entered[1], True, error)


def _tags(*kinds: type[events.Event]) -> tuple[object, ...]:
    return tuple(kind.__struct_config__.tag for kind in kinds)


if native.extension is not None:
    native.extension.bind_worker(workers, _sample_guard, (begin_step, executed, resume_step, sampled))
    native.extension.bind_scheduler(
        (Watch, CacheWatch, pool.PoolCount),
        (watches, pool.counts, _update_guard, _abort_guard, launch.record, digests.KEY, samples.TABLES, digests.MASK),
        table_listing.MAX_CHANGE_IDS,
        _tags(events.RequestQueued, events.RequestAdmitted, events.StepScheduled, events.StepCompleted)
        + _tags(events.RequestFinished, events.BlocksChanged, events.PoolChanged, events.QueuesChanged)
        + _tags(events.BlocksHashed),
        (added, scheduled, updated, freeing, pool.suspect),
    )
