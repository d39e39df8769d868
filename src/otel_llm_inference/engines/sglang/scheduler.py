"""The hooks in a scheduler's process. A step passes through two of them, in whichever loop runs."""

import time
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture.place import Task
from otel_llm_inference.capture.scheduler import paging
from otel_llm_inference.capture.worker import execution
from otel_llm_inference.engines.sglang import config, graphs, lockstep
from otel_llm_inference.engines.sglang.watch import Watch, arrival
from otel_llm_inference.journal.events import EngineStopping, PrefixCacheReset
from otel_llm_inference.log import logger
from otel_llm_inference.native import choose
from otel_llm_inference.patching import call_stack, errors
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import Hot

_enter, _leave = choose(execution.enter_step), choose(execution.leave_step)
_decode, _complete = choose(paging.decode), choose(paging.complete)
_drafts_guard = guard("sglang.scheduler.drafts")
_steps = execution.WorkerSteps("", 0)
_watch: Watch | None = None  # only in the first rank, since the others' schedulers do just the same


def adopt(scheduler: Any, engine: str, rank: int, warming: Task | None) -> None:
    global _steps, _watch
    if config.of("disagg").disaggregation_mode != "null":
        logger.warning("SGLang's disaggregated modes are not covered, so this scheduler reports only its start-up.")
        return
    _steps = execution.WorkerSteps(engine, rank)
    _steps.task = warming
    if not rank:
        (_watch := Watch(scheduler, engine, expects_warmup=warming is not None)).review()


def _run(scheduler: Any, batch: Any) -> object:
    if not ((requests := batch.reqs) and _steps.engine):  # data-parallel attention runs empty batches
        if _watch:
            lockstep.record(_watch.engine, 0, _watch.drafts or 1)
        return None
    is_extend = batch.forward_mode.is_extend()
    if _watch:
        if is_extend:
            _watch.extend(batch)
        elif _watch.own:
            tokens = len(requests) * (_watch.drafts or 1)
            _watch.step(requests, {}, tokens, _watch.free_since, _watch.own_among(requests))
        else:
            _decode(_watch, requests, len(requests) * (_watch.drafts or 1), _watch.free_since)
        _watch.review()
        if lockstep.gathered:
            lockstep.record(_watch.engine, _steps.step + 1, _watch.drafts or 1)
    return _enter(_steps, batch.extend_num_tokens if is_extend else len(requests))


def _ran(entered: Any, scheduler: Any, batch: Any, result: Any, error: BaseException | None) -> None:
    try:
        if graphs.captured and error is None:
            graphs.note_step(scheduler.tp_worker.model_runner, batch, result)
    finally:
        _leave(_steps, entered, error)
    if _watch:
        _watch.free_since = time.monotonic_ns()
        if _watch.encoded:
            _watch.note_encoded(batch)


def _encode(call: Call) -> None:
    """Each path to an encoder first moves the items that it has not found in a cache."""
    if _watch and _steps.is_open:
        _watch.encoded += call["items"]


def _process(scheduler: Any, batch: Any) -> tuple[Watch, int, int] | None:
    if not (_watch and batch.reqs):
        return None
    _watch.ended = []
    return _watch, time.monotonic_ns(), _watch.drafts and _watch.count_outputs(batch)


def _processed(state: tuple[Watch, int, int], scheduler: Any, batch: Any, _: Any, error: BaseException | None) -> None:
    watch, began, before = state
    ended, watch.ended = watch.ended, None
    if error is None:
        tokens = None
        if watch.drafts:
            tokens = watch.count_outputs(batch) - before
            _drafts_guard.run(watch.count_drafts, batch)
        _complete(watch, arrival(batch, began), tokens, not ended)
    if ended:
        watch.end(ended)
    watch.free_since = time.monotonic_ns()


def _rest(scheduler: Any, _: Any) -> None:
    if _steps.step:
        _steps.task = None
    if _watch:
        _watch.review()
        if not scheduler.pause_state.paused:
            _watch.nothing_scheduled()
            _watch.flush()
        _watch.free_since = time.monotonic_ns()


def _arrive(scheduler: Any, request: Any) -> None:
    if _watch and request.rid not in _watch.requests:
        _watch.arrive(request)
        if len(_watch.requests) == 1:  # else the next step has the gauges
            _watch.review()
            _watch.free_since = time.monotonic_ns()
        _watch.flush()


def _release(retirer: Any, request: Any) -> None:
    """The request is about to forget its lengths. One that is refused at the door has not arrived yet."""
    if _watch:
        _watch.arrive(request)
        is_aborted = type(request.finished_reason).__name__ == "FINISH_ABORT"
        end = request, request.kv.kv_committed_len, 0 if is_aborted else request.owned_kv_len()
        if _watch.ended is not None:  # after the step that gave it its last token
            _watch.ended.append(end)
        else:
            _watch.end([end])


def _retract(call: Call) -> None:
    if _watch and (request := call["req"]).rid in _watch.running:
        is_outranked = any(each.function.endswith(".preempt_to_schedule") for each in call_stack.capture())
        cause = "pause" if _watch.scheduler.pause_state.paused else "priority" if is_outranked else "memory"
        _watch.retract(request.rid, request.kv.kv_committed_len, cause)


def _try_adapter(call: Call) -> Around:
    yield
    if _watch:
        _watch.pass_over(call["req"].rid, None if call.result else "lora")


def _evict(tree: Any, tokens: int) -> None:
    if _watch:
        _watch.evicted(tokens)


def _flush_cache(call: Call) -> Around:
    yield
    if _watch and call.result:
        launch.record(PrefixCacheReset(_watch.engine))


def _copy(direction: int) -> Hot:
    def copied(began: int, controller: Any, first: Any, slots: Any, error: BaseException | None) -> None:
        if _watch and slots is not None:
            _watch.pages_moved[direction] += len(slots) // _watch.page

    return Hot(None, copied)


def _check_pool(call: Call) -> None:
    parts = sum(call.get(name, 0) for name in ("available", "evictable", "protected", "session_held", "uncached"))
    if _watch:
        _watch.pool_checked(call["pool_name"], call["total"], parts)


def _loop(call: Call) -> Around:
    yield  # its caller catches the error, and has the front end kill every process
    if _steps.engine:
        launch.record(EngineStopping(_steps.engine, *errors.at_end(call.error)))


_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_RETIRER = "sglang.srt.managers.scheduler_components.request_retirer:RequestRetirer"
_CHECKER = "sglang.srt.managers.scheduler_components.invariant_checker:SchedulerInvariantChecker"
_COPIER = "sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller:HybridCacheController"
HOOKS = [
    Hook("sglang.scheduler.run", f"{_SCHEDULER}.run_batch", Hot(_run, _ran)),
    Hook("sglang.scheduler.process", f"{_SCHEDULER}.process_batch_result", Hot(_process, _processed)),
    Hook("sglang.scheduler.idle", f"{_SCHEDULER}.on_idle", Hot(_rest)),
    Hook("sglang.scheduler.paused", f"{_SCHEDULER}._record_scheduler_state_for_paused_engine", Hot(_rest)),
    Hook("sglang.scheduler.arrive", f"{_SCHEDULER}._finish_generate_request", Hot(_arrive)),
    Hook("sglang.scheduler.queue", f"{_SCHEDULER}._add_request_to_queue", Hot(_arrive)),
    Hook("sglang.scheduler.release", f"{_RETIRER}.release", Hot(_release)),
    Hook("sglang.scheduler.drop", f"{_RETIRER}.abort_retracted", Hot(_release)),
    Hook("sglang.scheduler.retract", f"{_RETIRER}.retract", _retract, ("req",)),
    Hook("sglang.scheduler.lora", f"{_SCHEDULER}.can_schedule_lora_req", _try_adapter, ("req",)),
    Hook("sglang.scheduler.flush", f"{_SCHEDULER}.flush_cache", _flush_cache),
    Hook("sglang.scheduler.loop", f"{_SCHEDULER}.run_event_loop", _loop),
    Hook("sglang.scheduler.check", f"{_CHECKER}._check_pool_invariant", _check_pool, ("pool_name", "total")),
    Hook("sglang.encode", "sglang.srt.managers.mm_schedule:_move_items_to_device", _encode, ("items",)),
    Hook("sglang.evict", "sglang.srt.mem_cache.base_prefix_cache:BasePrefixCache.update_eviction_metrics", Hot(_evict)),
    Hook("sglang.hicache.write", f"{_COPIER}.write", _copy(0)),
    Hook("sglang.hicache.load", f"{_COPIER}.load", _copy(1)),
]
