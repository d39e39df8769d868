"""The continuous-batching loop: steps, and each request's way through them. All of it is on one thread."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from otel_llm_inference.capture.scheduler import digests, samples
from otel_llm_inference.capture.worker import execution
from otel_llm_inference.engines.transformers.batch import Batch, host_side, output_tokens, prompt_tokens
from otel_llm_inference.engines.transformers.session import Session
from otel_llm_inference.engines.transformers.tables import Tables
from otel_llm_inference.journal.events import PrefixCacheDescribed, PrefixCacheReset, RequestAnswered
from otel_llm_inference.native import choose
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import Hot

_enter, _leave = choose(execution.enter_step), choose(execution.leave_step)
# The cache's classes change more than the rest, so its figures may fail alone.
_cache_guard = guard("transformers.batching.kv_cache")
_prefix_guard = guard("transformers.batching.prefixes")


def _finish_reason(state: Any) -> str:
    if state.status.name != "FINISHED":
        return "abort"
    return "stop" if state._eos_token_ids.intersection(state.generated_tokens[-1:]) else "length"


class _Watch:
    """What is recorded of one continuous-batching loop."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.lane = session.lane
        self.recorder = self.lane.recorder
        self.processor: Any = None
        self.tables: Tables | None = None
        self.block_tokens: int | None = None  # if digests are wanted
        self.live: dict[str, Any] = {}
        self.has_odd_ids = False  # a program may give ids that are not strings
        self.prefilling: set[str] = set()
        self.unstarted: set[str] = set()  # in no batch yet, though a prefix hit may have moved their positions
        self.coming_back: set[str] = set()  # preempted, and about to be queued again
        self.maybe_finished: dict[str, str | None] = {}  # with the error's type, if it failed
        self.in_flight: deque[Batch] = deque()
        self.began = self.awaited = self.arrived = 0  # the last scheduling, wait for the device, and result

    def adopt(self, processor: Any) -> None:
        self.processor = processor
        self.tables = _cache_guard.run(Tables, processor, self.lane)
        self.block_tokens = _prefix_guard.run(self._describe_prefixes, processor.cache)

    def _describe_prefixes(self, cache: Any) -> int | None:
        sizes = [each.tokens_per_page for each in cache.cache_allocators.values()]
        if not cache.use_prefix_sharing or not self.recorder.describe_prefixes(
            PrefixCacheDescribed(self.recorder.engine, math.lcm(*sizes), "all" if len(sizes) == 1 else None)
        ):
            return None
        self.recorder.unwritten.append(PrefixCacheReset(self.lane.key))  # an earlier manager's cache has gone
        return math.lcm(*sizes)

    def _record_hashes(self, id: str, state: Any, is_output: bool) -> None:
        if size := self.block_tokens:
            prompt = prompt_tokens(state)
            tokens = state.initial_tokens + state.generated_tokens if is_output else state.initial_tokens[:prompt]
            if (first := prompt // size * is_output) < len(tokens) // size or not is_output:
                sampled = () if is_output else samples.of_prompt(tokens)
                self.recorder.hashed(id, first, digests.of_tokens(tokens, size, first), samples=sampled)

    def queue(self, state: Any) -> None:
        id = str(state.request_id)
        self.has_odd_ids |= id is not state.request_id
        if id in self.coming_back:
            self.coming_back.remove(id)
        else:
            self.session.taken(id)
            self.recorder.queued(id, "text_completion", prompt_tokens(state), state.max_new_tokens)
        self.live[id] = state
        if not state.is_cpu_offloaded:
            self.prefilling.add(id)
            self.unstarted.add(id)

    def schedule(self, batch: Batch) -> None:
        recorder, members, prefills = self.recorder, {*batch.requests}, {}
        if unusual := (members - recorder.batch) | (members & self.prefilling):
            batch.doubt(unusual)
        for id, entry in batch.in_doubt.items():
            if id not in recorder.batch:
                self._admit(id, entry)
            if id in self.prefilling:
                prefills[id] = entry.query_length
                if entry.has_new_token:
                    self.prefilling.remove(id)
        self.in_flight.append(batch)
        prefill_tokens = sum(prefills.values())
        recorder.step_scheduled(members, prefill_tokens, batch.tokens - prefill_tokens, self.began, prefills)

    def _admit(self, id: str, entry: Any) -> None:
        self.unstarted.discard(id)
        _prefix_guard.run(self._record_hashes, id, entry.state, False)
        self.recorder.admitted(id, entry.state.position_offset - entry.query_length, prompt_tokens(entry.state))
        if self.tables is not None:
            self.tables.left_host(id, is_restored=True)

    def may_leave(self, id: str) -> None:
        """With asynchronous batching it can be in a step that has yet to complete."""
        for batch in self.in_flight:
            batch.doubt({id})

    def abandon_steps(self) -> None:
        """These failed, or ran ahead for requests that have since ended."""
        while self.in_flight:
            self.recorder.step_completed(0, self.in_flight.popleft().requests)

    def review(self) -> None:
        """Record the blocks, ends and gauges as they are now, and flush."""
        scheduler, ended = self.processor.scheduler, {}
        while self.maybe_finished:
            id, error_type = self.maybe_finished.popitem()
            key = self.live[id].request_id if id in self.live else None
            if key is not None and key not in scheduler.active_requests and key not in scheduler.waiting_requests:
                ended[id] = error_type
        if self.tables is not None:
            for id in ended:
                self.tables.left_host(id, is_restored=False)
            _cache_guard.run(self.tables.report)
        for id, error_type in ended.items():
            self._finish(id, error_type)
        self.report_queues()
        if self.recorder.is_snapshot_due(len(self.live)):
            running = self.recorder.batch & self.live.keys()
            started = {id: (prompt_tokens(self.live[id]), output_tokens(self.live[id])) for id in running}
            self.recorder.snapshot(self.live, started, _cache_guard.run(self.tables.snapshot) if self.tables else None)

    def report_queues(self, is_paused: bool = False) -> None:
        scheduler, offloader = self.processor.scheduler, self.processor.offloading_manager
        swapped = len(offloader._request_id_to_cpu_blocks)
        running, waiting = len(scheduler.active_requests), len(scheduler.waiting_requests) - swapped
        self.recorder.queues(running, waiting, None if offloader._cpu_pool is None else swapped, is_paused)
        self.recorder.flush()

    def _finish(self, id: str, error_type: str | None) -> None:
        state = self.live.pop(id)
        self.prefilling.discard(id)
        self.unstarted.discard(id)
        reason = "error" if error_type else _finish_reason(state)
        tokens = output_tokens(state)
        self.recorder.unwritten.append(RequestAnswered(self.lane.key, id, reason, tokens, error_type))
        _prefix_guard.run(self._record_hashes, id, state, True)
        self.recorder.finished(id, reason, tokens, state.position_offset)
        self.recorder.flush()  # before its id can be announced again
        self.session.forget(id)


_InStep = tuple[_Watch, Any]
_InUpdate = tuple[_Watch, Batch | None, dict[str, int], bool]
_current: ContextVar[_Watch | None] = ContextVar("otel_llm_inference.transformers.watch", default=None)


@contextmanager
def watching(session: Session) -> Iterator[None]:
    """With tensor parallelism every rank runs the scheduler, and the driver alone reports it."""
    watch = _Watch(session)
    token = _current.set(watch)
    try:
        yield
    finally:
        _current.reset(token)
    if watch.processor is not None:
        watch.abandon_steps()
        watch.review()


def _attached() -> _Watch | None:
    watch = _current.get()
    return watch if watch is not None and watch.processor is not None else None


def _prepare(processor: Any, _: Any) -> _Watch | None:
    if (watch := _current.get()) is None:
        return None
    if watch.processor is None:
        watch.session.ready(None)
        if not watch.session.is_driver:
            return None
        watch.adopt(processor)
    watch.began = time.monotonic_ns()
    return watch


def _prepared(watch: _Watch, processor: Any, _: Any, has_batch: Any, error: BaseException | None) -> None:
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
    held = _cache_guard.run(tables.held_before, call["victim_block_tables"]) if tables is not None else None
    yield
    for state in call["victims"] if call.error is None else ():
        id, is_swapped = str(state.request_id), state.request_id in call.result
        computed = 0 if id in watch.unstarted else state.position_offset
        watch.recorder.preempted(id, "swap" if is_swapped else "recompute", computed, held)
        watch.coming_back.add(id)
        watch.may_leave(id)
        if is_swapped and tables is not None:
            _cache_guard.run(tables.swapped_out, state.request_id)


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
