"""The V1 scheduler: steps, and each request's way through them."""

from itertools import compress
from operator import attrgetter
from typing import Any

from otel_llm_inference.capture import startup
from otel_llm_inference.capture.patching import patcher
from otel_llm_inference.capture.patching.guard import guard
from otel_llm_inference.capture.patching.hook import Around, Call, Hook
from otel_llm_inference.capture.patching.hot import ById, Hot
from otel_llm_inference.capture.scheduling import SchedulerProbe
from otel_llm_inference.engines.vllm import identity, offload
from otel_llm_inference.engines.vllm.cache import CacheWatch
from otel_llm_inference.schema import span

_new_tokens, _request_id = attrgetter("new_token_ids"), attrgetter("request_id")
# Block tables change more often between releases than the rest, so they may fail alone.
_cache_guard = guard("vllm.kv_cache")
_schedule_guard = guard("vllm.scheduler.schedule")


class _Watch:
    """Holds no reference to its scheduler, which would keep that alive."""

    def __init__(self, scheduler: Any) -> None:
        self.probe = SchedulerProbe(identity.introduce(scheduler.vllm_config), holds_back=True)
        self.cache = _cache_guard.run(CacheWatch, scheduler, self.probe)
        self.awaiting_admission: set[str] = set()
        self.prefilling: set[str] = set()
        self.finished: list[tuple[str, str, int, int]] = []
        self.is_updating = False
        # A pause that cannot be seen must not pass for a stall.
        self._sees_pauses = not hasattr(scheduler, "pause_state") or guard("vllm.scheduler.pause").state is not None

    def settle(self, scheduler: Any) -> None:
        """Holdings go first: what a request holds when its end is reported counts as retained."""
        try:
            if self.cache is not None:
                _cache_guard.run(self.cache.report)
            if self.finished:
                for ending in self.finished:
                    self.probe.finished(*ending)
                self.finished.clear()
            if self.probe.missed_an_end(scheduler.requests):
                self.awaiting_admission &= scheduler.requests.keys()
                self.prefilling &= scheduler.requests.keys()
                self.reread()
                self.resynchronise(scheduler)
                self.settle(scheduler)
            self.count_queues(scheduler)
        finally:
            self.probe.flush()

    def reread(self) -> None:
        if self.cache is not None:
            _cache_guard.run(self.cache.reread)

    def resynchronise(self, scheduler: Any) -> None:
        if self.probe.resynchronise(scheduler.requests):
            # A request that a connector keeps may have ended unseen, and would pass for a live holder.
            self.finished += [_ending(request) for request in scheduler.requests.values() if request.is_finished()]
            if self.cache is not None:
                self.cache.restate_all()

    def count_queues(self, scheduler: Any) -> None:
        # In the middle of an update, requests that have ended are still in the queues.
        running, waiting = scheduler.get_request_counts() if scheduler.requests else (0, 0)
        self.probe.queues(running, waiting, None, not (self._sees_pauses and scheduler.get_num_unfinished_requests()))


_watches: ById[_Watch] = ById()


def adopt(scheduler: Any) -> _Watch:
    """Not done in the scheduler's own constructor: a subclass may replace its cache manager afterwards."""
    watch = _watches.get(id(scheduler))
    if watch is None:
        patcher.apply_to_class_of(scheduler, SCHEDULER_HOOKS)
        watch = _watches.attach(scheduler, _Watch(scheduler))
        watch.settle(scheduler)
    return watch


def _build(call: Call) -> Around:
    with startup.task(span.SCHEDULER_INIT, identity.introduce(call["vllm_config"]), None) as task:
        yield
        task.error = call.error
        if call.error is None:
            patcher.apply_to_class_of(call.instance, SCHEDULER_HOOKS)
            task.attributes |= offload.describe(call.instance)


def _add(scheduler: Any, request: Any) -> _Watch | None:
    watch = adopt(scheduler)
    if request.request_id in scheduler.requests:  # more input for a live request
        return None
    is_pooling = getattr(request, "pooling_params", None) is not None
    operation, most = ("embeddings", None) if is_pooling else ("text_completion", request.max_tokens)
    is_session = bool(getattr(request, "resumable", False))
    watch.probe.queued(request.request_id, operation, request.num_prompt_tokens, most, is_session)
    watch.awaiting_admission.add(request.request_id)
    return watch


def _added(watch: _Watch, scheduler: Any, request: Any, result: Any, error: BaseException | None) -> None:
    try:
        watch.count_queues(scheduler)
    finally:
        watch.probe.flush()


def _schedule(scheduler: Any, _: Any) -> _Watch:
    watch = adopt(scheduler)
    watch.resynchronise(scheduler)
    if watch.cache is not None and (failed := getattr(scheduler, "failed_recving_kv_req_ids", None)):
        watch.cache.loads_failed(failed)
    return watch


def _scheduled(watch: _Watch, scheduler: Any, _: Any, output: Any, error: BaseException | None) -> None:
    if output is None:
        watch.probe.flush()
        return
    tokens, running = output.num_scheduled_tokens, output.scheduled_cached_reqs
    joined = [new.req_id for new in output.scheduled_new_reqs] if output.scheduled_new_reqs else []
    if watch.awaiting_admission and hasattr(running, "resumed_req_ids"):
        joined += running.resumed_req_ids
    for id in joined:
        watch.prefilling.add(id)
        if id in watch.awaiting_admission:
            watch.awaiting_admission.remove(id)
            watch.probe.admitted(id, scheduler.requests[id].num_computed_tokens - tokens[id])
    if tokens:
        prefill = _prefill_tokens(watch, scheduler.requests, tokens) if watch.prefilling else 0
        watch.probe.step_scheduled(tokens, prefill, output.total_num_scheduled_tokens - prefill)
    if watch.cache is not None:
        _cache_guard.run(watch.cache.scheduled, output, joined)
    watch.settle(scheduler)


def _prefill_tokens(watch: _Watch, requests: dict[str, Any], tokens: dict[str, int]) -> int:
    total = 0
    for id in tokens.keys() & watch.prefilling:
        # A prompt's last token can be scheduled together with speculative ones.
        beyond_prompt = requests[id].num_computed_tokens - requests[id].num_tokens
        total += tokens[id] - max(0, beyond_prompt)
        if beyond_prompt >= 0:
            watch.prefilling.remove(id)
    return total


def _update(scheduler: Any, _: Any) -> _Watch:
    watch = adopt(scheduler)
    if _schedule_guard.state != "active":  # nothing has told us which tables grew
        watch.reread()
        watch.settle(scheduler)
    watch.is_updating = True
    return watch


def _updated(watch: _Watch, scheduler: Any, step: Any, by_client: Any, error: BaseException | None) -> None:
    watch.is_updating = False
    try:
        if error is None and (batch := step.num_scheduled_tokens):
            outputs: list[Any] = []
            for each_client in by_client.values():
                outputs += each_client.outputs
            counts = [*map(len, map(_new_tokens, outputs))]
            is_everyone = len(counts) == len(batch) and all(counts)
            receivers = batch if is_everyone else [*map(_request_id, compress(outputs, counts))]
            watch.probe.step_completed(receivers, sum(counts))
    finally:
        watch.settle(scheduler)


def _preempt(call: Call) -> None:
    watch, request = adopt(call.instance), call.first
    held = _cache_guard.run(watch.cache.before_preempting, request.request_id) if watch.cache is not None else None
    watch.probe.preempted(request.request_id, "recompute", request.num_computed_tokens, held)
    watch.probe.flush()
    watch.awaiting_admission.add(request.request_id)
    watch.prefilling.discard(request.request_id)


def _ending(request: Any) -> tuple[str, str, int, int]:
    reason = str(request.get_finished_reason())
    return request.request_id, reason, request.num_output_tokens, request.num_computed_tokens


def _free(scheduler: Any, request: Any) -> _Watch | None:
    watch, id = adopt(scheduler), request.request_id
    watch.finished.append(_ending(request))
    watch.awaiting_admission.discard(id)
    watch.prefilling.discard(id)
    if watch.cache is not None:
        watch.cache.finished(id)
    return None if watch.is_updating else watch  # its caller's hook is off


def _freed(watch: _Watch, scheduler: Any, request: Any, result: Any, error: BaseException | None) -> None:
    watch.settle(scheduler)


def _settle_afterwards(call: Call) -> Around:
    watch = adopt(call.instance)
    if not watch.is_updating:
        watch.is_updating = True
        yield
        watch.is_updating = False
        watch.settle(call.instance)


SCHEDULER_HOOKS = [
    Hook("vllm.scheduler.add", "add_request", Hot(_add, _added)),
    Hook("vllm.scheduler.schedule", "schedule", Hot(_schedule, _scheduled)),
    Hook("vllm.scheduler.update", "update_from_output", Hot(_update, _updated)),
    Hook("vllm.scheduler.preempt", "_preempt_request", _preempt),
    Hook("vllm.scheduler.free", "_free_request", Hot(_free, _freed)),
    Hook("vllm.scheduler.abort", "finish_requests", _settle_afterwards),
    Hook("vllm.scheduler.pause", "set_pause_state", _settle_afterwards, optional=True),
    Hook("vllm.scheduler.reset", "reset_prefix_cache", _settle_afterwards),
]
HOOKS = [Hook("vllm.scheduler.init", "vllm.v1.core.sched.scheduler:Scheduler.__init__", _build, ("vllm_config",))]
