"""The hooks on the continuous-batching loop. All of it is on one thread."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from otel_llm_inference.capture.worker import execution
from otel_llm_inference.engines.transformers.batch import Batch, host_side
from otel_llm_inference.engines.transformers.session import Session
from otel_llm_inference.engines.transformers.watch import Watch, cache_guard
from otel_llm_inference.native import choose
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import Hot

_enter, _leave = choose(execution.enter_step), choose(execution.leave_step)
_InStep = tuple[Watch, Any]
_InUpdate = tuple[Watch, Batch | None, dict[str, int], bool]
_current: ContextVar[Watch | None] = ContextVar("otel_llm_inference.transformers.watch", default=None)


@contextmanager
def watching(session: Session) -> Iterator[None]:
    """With tensor parallelism every rank runs the scheduler, and the driver alone reports it."""
    watch = Watch(session)
    token = _current.set(watch)
    try:
        yield
    finally:
        _current.reset(token)
    if watch.processor is not None:
        watch.abandon_steps()
        watch.review()


def _attached() -> Watch | None:
    watch = _current.get()
    return watch if watch is not None and watch.processor is not None else None


def _prepare(processor: Any, _: Any) -> Watch | None:
    if (watch := _current.get()) is None:
        return None
    if watch.processor is None:
        watch.session.ready(None)
        if not watch.session.is_driver:
            return None
        watch.adopt(processor)
    watch.began = time.monotonic_ns()
    return watch


def _prepared(watch: Watch, processor: Any, _: Any, has_batch: Any, error: BaseException | None) -> None:
    if has_batch:
        watch.schedule(Batch(processor, watch.has_odd_ids))
    elif not processor.has_pending_requests():
        watch.abandon_steps()
    watch.review()


def _step(processor: Any, _: Any) -> _InStep | None:
    if (watch := _attached()) is None or not watch.in_flight:
        return None
    batch, lane = watch.in_flight[-1], watch.lane
    entered = _enter(lane.steps, 0)
    if batch.bucket is not None:
        lane.buckets[batch.family].chosen(batch.bucket, None, batch.bucket[0] - batch.tokens)
    return watch, entered


def _stepped(state: _InStep, processor: Any, _: Any, result: Any, error: BaseException | None) -> None:
    watch, entered = state
    _leave(watch.lane.steps, entered, error)


def _update(processor: Any, _: Any) -> _InUpdate | None:
    if (watch := _attached()) is None:
        return None
    watch.arrived = time.monotonic_ns()
    entries = host_side(processor.inputs_and_outputs).requests_in_batch
    # With asynchronous batching this is the step before the one that has just been launched.
    batch = watch.in_flight.popleft() if watch.in_flight and watch.in_flight[0].entries is entries else None
    return watch, batch, batch.output_lengths() if batch else {}, bool(processor.scheduler._requests_to_fork)


def _updated(before: _InUpdate, processor: Any, _: Any, result: Any, error: BaseException | None) -> None:
    watch, batch, lengths, forks = before
    if batch is not None:
        silent = batch.without_output(lengths, error is not None)
        watch.recorder.step_completed(len(batch.requests) - len(silent), silent, watch.arrived, watch.awaited)
    for id, state in processor.scheduler.active_requests.items() if forks else ():
        if str(id) not in watch.live:
            watch.queue(state)
    if forks or watch.maybe_finished:
        watch.review()
    else:  # the scheduler is called next, and its review finds any block that was exchanged for a cached one
        watch.recorder.flush()


def _await_device(ios: Any, _: Any) -> None:
    if watch := _current.get():
        watch.awaited = time.monotonic_ns()


def _result_arrived(_: int, ios: Any, first: Any, result: Any, error: BaseException | None) -> None:
    """Asynchronous batching waits here, at the start of its update."""
    if watch := _attached():
        watch.arrived = time.monotonic_ns()


def _pause(call: Call) -> Around:
    if watch := _attached():
        watch.review()
        watch.report_queues(is_paused=True)
        yield
        watch.report_queues()


def _add(scheduler: Any, state: Any) -> None:
    if watch := _attached():
        watch.queue(state)


def _may_end(scheduler: Any, request: Any) -> None:
    if watch := _attached():
        watch.maybe_finished.setdefault(id := str(request), None)
        watch.may_leave(id)


def _fail(call: Call) -> None:
    if watch := _current.get():
        id, error_type = str(call["state"].request_id), type(call["error"]).__name__
        if id in watch.live:
            watch.maybe_finished[id] = error_type
            watch.may_leave(id)
        elif watch.session.is_driver:  # it never reached the scheduler
            watch.session.answered(id, "error", 0, error_type)
            watch.session.forget(id)


def _preempt(call: Call) -> Around:
    """Called with or without a host pool. Victims that it does not return are reset, to be computed again."""
    if (watch := _attached()) is None:
        return
    tables = watch.tables
    held = cache_guard.run(tables.held_before, call["victim_block_tables"]) if tables is not None else None
    yield
    for state in call["victims"] if call.error is None else ():
        id, is_swapped = str(state.request_id), state.request_id in call.result
        computed = 0 if id in watch.unstarted else state.position_offset
        watch.recorder.preempted(id, "swap" if is_swapped else "recompute", computed, held)
        watch.coming_back.add(id)
        watch.may_leave(id)
        if is_swapped and tables is not None:
            cache_guard.run(tables.swapped_out, state.request_id)


_PACKAGE = "transformers.generation.continuous_batching"
_PROCESSOR = f"{_PACKAGE}.continuous_api:ContinuousBatchProcessor"
_IO = f"{_PACKAGE}.input_outputs"
_SCHEDULER = f"{_PACKAGE}.scheduler:Scheduler"
HOOKS = [
    Hook("transformers.batching.schedule", f"{_PROCESSOR}.prepare_next_batch", Hot(_prepare, _prepared)),
    Hook("transformers.batching.step", f"{_PROCESSOR}._generation_step", Hot(_step, _stepped)),
    Hook("transformers.batching.update", f"{_PROCESSOR}.update_batch", Hot(_update, _updated)),
    Hook("transformers.batching.wait", f"{_IO}:ContinuousBatchingIOs.retrieve_device_outputs", Hot(_await_device)),
    Hook(
        "transformers.batching.result",
        f"{_IO}:ContinuousBatchingAsyncIOs.prepare_batch_update",
        Hot(None, _result_arrived),
    ),
    Hook("transformers.batching.pause", f"{_PACKAGE}.continuous_api:BackgroundThreadStatus.pause_and_wait", _pause),
    Hook("transformers.batching.add", f"{_SCHEDULER}.add_waiting_request", Hot(_add)),
    Hook("transformers.batching.finish", f"{_SCHEDULER}.finish_request", Hot(_may_end)),
    Hook("transformers.batching.cancel", f"{_SCHEDULER}.set_request_cancellation", Hot(_may_end)),
    Hook(
        "transformers.batching.fail",
        f"{_PACKAGE}.continuous_api:OutputRouter.fail_and_deliver",
        _fail,
        ("state", "error"),
    ),
    Hook(
        "transformers.batching.preempt",
        f"{_PACKAGE}.offloading_manager:OffloadingManager._offload_to_cpu",
        _preempt,
        ("victims", "victim_block_tables"),
    ),
]
