"""The V0 scheduler: steps, and each request's way through them."""

import weakref
from itertools import compress, count
from operator import not_
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference import launch
from otel_llm_inference.capture import startup
from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder
from otel_llm_inference.engines.vllm.v0 import cache, identity
from otel_llm_inference.engines.vllm.v0.batch import Batch, computed_tokens
from otel_llm_inference.journal.events import RequestAnswered
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.schema import span

# A fork's block manager may differ more than the rest, so it may fail alone.
_cache_guard = guard("vllm.v0.kv_cache")


class _Watch:
    """Of one engine, which has a scheduler for each pipeline stage. It must keep none of them alive."""

    def __init__(self, engine: Any, key: str) -> None:
        self.recorder = SchedulerRecorder(key)
        self.live: dict[str, Any] = {}
        self.groups: dict[int, Any] = {}  # by the ids of their sequences
        self.maybe_finished: dict[str, Any] = {}
        self.batches: dict[int, Batch] = {}  # those in flight, by their scheduler's id
        self._schedulers = [weakref.proxy(each) for each in engine.scheduler]
        managers = [each.block_manager for each in engine.scheduler]
        self.cache: cache.CacheWatch | None = None
        if cache.has_blocks(managers[0]):
            self.cache = _cache_guard.run(cache.CacheWatch, managers, self.groups, self.recorder)

    def complete(self, metadata: list[Any]) -> None:
        for scheduler, batch in list(self.batches.items()):
            if batch.metadata is metadata:
                del self.batches[scheduler]
                self.recorder.step_completed(*batch.outcome())

    def review(self) -> None:
        """Record the blocks, ends and gauges as they are now, and flush."""
        if self.cache is not None:
            _cache_guard.run(self.cache.report)
        while self.maybe_finished:
            id, group = self.maybe_finished.popitem()
            if group.is_finished() and self.live.get(id) is group:
                self._finish(id, group)
        self.report_queues()
        if self.recorder.is_snapshot_due(len(self.live)):
            started = {id: _lengths(self.live[id]) for id in self.recorder.batch & self.live.keys()}
            self.recorder.snapshot(self.live, started, _cache_guard.run(self.cache.snapshot) if self.cache else None)

    def report_queues(self) -> None:
        lengths = ((len(each.running), len(each.waiting), len(each.swapped)) for each in self._schedulers)
        running, waiting, swapped = map(sum, zip(*lengths, strict=True))
        self.recorder.queues(running, waiting, swapped)
        self.recorder.flush()

    def _finish(self, id: str, group: Any) -> None:
        del self.live[id]
        for sequence in group.seqs:
            self.groups.pop(sequence.seq_id, None)
        # Of several sequences' reasons, the gravest: abort, then length, then stop.
        reason = min(sequence.status.get_finished_reason(sequence.status) for sequence in group.seqs)
        _, tokens = _lengths(group)
        self.recorder.unwritten.append(RequestAnswered(self.recorder.engine, id, reason, tokens))
        self.recorder.finished(id, reason, tokens, computed_tokens(group))


def _lengths(group: Any) -> tuple[int, int]:
    return group.seqs[0].get_prompt_len(), sum(sequence.get_output_len() for sequence in group.seqs)


_watches: WeakKeyDictionary[Any, _Watch] = WeakKeyDictionary()  # by the engine, and by each of its schedulers


def adopt(engine: Any, key: str) -> None:
    watch = _watches[engine] = _Watch(engine, key)
    patcher.apply_to_class_of(engine, ENGINE_HOOKS)
    for scheduler in engine.scheduler:
        _watches[scheduler] = watch
        patcher.apply_to_class_of(scheduler, SCHEDULER_HOOKS)
    watch.review()


def fail_requests(engine: Any, error: BaseException) -> None:
    if watch := _watches.get(engine):
        for request in watch.live:
            launch.record(RequestAnswered(watch.recorder.engine, request, "error", None, type(error).__name__))


def _build(call: Call) -> Around:
    if startup.stage == "warmup":  # otherwise it is part of no engine
        with startup.task(span.SCHEDULER_INIT, identity.starting(), None) as task:
            yield
            task.error = call.error
            if call.error is None:
                task.attributes |= cache.describe_host(call.instance.block_manager)


def _add(call: Call) -> Around:
    if watch := _watches.get(call.instance):
        group = call.first
        id, sampling = group.request_id, group.sampling_params
        operation, most = ("embeddings", None) if sampling is None else ("text_completion", sampling.max_tokens)
        ending = (False, 0) if sampling is None else (bool(sampling.ignore_eos), int(sampling.min_tokens))
        watch.recorder.queued(id, operation, group.seqs[0].get_prompt_len(), most, False, None, *ending)
        watch.live[id] = group
        watch.groups.update((sequence.seq_id, group) for sequence in group.seqs)
        yield
        watch.report_queues()


def _schedule(call: Call) -> Around:
    scheduler = call.instance
    if (watch := _watches.get(scheduler)) is None:
        return
    if failed := watch.batches.get(id(scheduler)):
        watch.complete(failed.metadata)
    yield
    if call.error is not None:
        return
    metadata, outputs = call.result[:2]
    if metadata:
        batch = watch.batches[id(scheduler)] = Batch(metadata, outputs, scheduler.cache_config.block_size)
        _admit(watch.recorder, batch)
        watch.recorder.step_scheduled(batch.requests, batch.prefill_tokens, batch.decode_tokens, 0, batch.prefills)
    watch.maybe_finished.update((group.request_id, group) for group in outputs.ignored_seq_groups)
    if watch.cache is not None:
        watch.cache.scheduled(outputs)
    watch.review()


def _admit(recorder: SchedulerRecorder, batch: Batch) -> None:
    for at in compress(count(), map(not_, map(recorder.batch.__contains__, batch.requests))):
        recorder.admitted(batch.requests[at], batch.known_tokens(at), batch.prompt_tokens(at))


def _preempt(call: Call) -> Around:
    if watch := _watches.get(call.instance):
        group = call.first
        held = _cache_guard.run(watch.cache.device_blocks) if watch.cache is not None else None
        computed = computed_tokens(group)
        yield
        if call.error is None:
            watch.recorder.preempted(group.request_id, call.result.name.lower(), computed, held)


def _fork(call: Call) -> None:
    if (watch := _watches.get(call.instance)) and (group := watch.groups.get(call["parent_seq"].seq_id)):
        watch.groups[call["child_seq"].seq_id] = group


def _free(call: Call) -> None:
    if (watch := _watches.get(call.instance)) and (group := watch.groups.get(call.first.seq_id)):
        watch.maybe_finished[group.request_id] = group


def _review_afterwards(call: Call) -> Around:
    if watch := _watches.get(call.instance):
        yield
        watch.review()


def _tokens_appended(call: Call) -> Around:
    """With asynchronous output processing: tokens are appended now, and checked during the next step."""
    if watch := _watches.get(call.instance):
        yield
        watch.complete(call["seq_group_metadata_list"])
        watch.review()


def _outputs_processed(call: Call) -> Around:
    watch, queue = _watches.get(call.instance), call["ctx"].output_queue
    if watch is not None and queue and not call.get("request_id"):
        output = queue[0]
        yield
        if output.is_last_step:
            watch.complete(output.seq_group_metadata_list)
        watch.review()


SCHEDULER_HOOKS = [
    Hook("vllm.v0.scheduler.add", "add_seq_group", _add),
    Hook("vllm.v0.scheduler.schedule", "schedule", _schedule),
    Hook("vllm.v0.scheduler.preempt", "_preempt", _preempt),
    Hook("vllm.v0.scheduler.fork", "fork_seq", _fork, ("parent_seq", "child_seq")),
    Hook("vllm.v0.scheduler.free", "free_seq", _free),
    Hook("vllm.v0.scheduler.abort", "abort_seq_group", _review_afterwards),
    Hook("vllm.v0.scheduler.reset", "reset_prefix_cache", _review_afterwards, optional=True),
]
ENGINE_HOOKS = [
    Hook("vllm.v0.engine.advance", "_advance_to_next_step", _tokens_appended, ("seq_group_metadata_list",)),
    Hook("vllm.v0.engine.outputs", "_process_model_outputs", _outputs_processed, ("ctx",)),
]
HOOKS = [Hook("vllm.v0.scheduler.init", "vllm.core.scheduler:Scheduler.__init__", _build)]
