"""One scheduler and its workers: who it is, and where each of its events goes."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from otel_llm_inference import text
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import Attributes, AttributeValue
from otel_llm_inference.schema import attr
from otel_llm_inference.state.attribution.admission import Admission
from otel_llm_inference.state.attribution.attribution import Accounts
from otel_llm_inference.state.freezes import Freezes
from otel_llm_inference.state.indexes import Identity
from otel_llm_inference.state.kv_cache.cache import NOTHING, Cache
from otel_llm_inference.state.kv_cache.prefixes.cache import PrefixCache
from otel_llm_inference.state.observer import Observer
from otel_llm_inference.state.recovery import Recovery
from otel_llm_inference.state.requests.open_requests import MAX_REQUESTS, OpenRequests
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.slowdowns.detector import Slowdowns
from otel_llm_inference.state.steps.loop_time import LoopTime
from otel_llm_inference.state.steps.outputs import Outputs
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.tracker import Steps
from otel_llm_inference.state.totals import Totals

HELD_UP_NS = 1_000_000_000
Labels = tuple[tuple[str, str | int], ...]


class Row(NamedTuple):
    prompt_tokens: int | None
    outputs: int
    device_blocks: int
    host_blocks: int


class Engine:
    def __init__(
        self,
        seen: events.EngineSeen,
        identity: Identity,
        open_requests: OpenRequests,
        observer: Observer,
        engines: Collection["Engine"],
        freezes: Freezes,
    ) -> None:
        self.seen, self.key, self.instance = seen, seen.engine, seen.instance
        self.index = identity.number
        self.labels: Labels = (
            (attr.ENGINE_NAME, identity.name),
            (attr.ENGINE_INDEX, identity.number),
            (attr.MODEL, identity.model),
            *([(attr.DATA_PARALLEL_RANK, seen.data_parallel_rank)] if seen.data_parallel_rank else []),
        )
        self.attributes: dict[str, AttributeValue] = dict(self.labels)
        self.attributes |= {attr.ENGINE_NAME: seen.name, attr.MODEL: text.name(seen.model)}  # never `other` on a span
        self.observer, self._engines, self.freezes = observer, engines, freezes
        self.pids: set[int] = set()  # the live processes that have introduced it
        self.descriptions: dict[str, Attributes] = {}  # by topic
        self.scheduler_pid: int | None = None
        self.ranks: dict[int, int] = {}  # those on this host, and their processes
        self.front_end_pids: set[int] = set()
        self.has_ended = self.is_replaced = False
        self.killed_child: tuple[int, str] | None = None  # for whose death its front end kills the other processes
        self.open_requests = open_requests
        self.requests: dict[str, Request] = {}  # those that its scheduler has, oldest first
        self.queues: events.QueuesChanged | None = None
        self.has_queued_work = False
        self.has_had_work_since = 0
        self.roles: set[str] = set()  # prefill and decode, where those are apart
        self.totals = Totals()
        self.steps = Steps(self)
        self.loop = LoopTime(self.totals.activity_nanoseconds)
        self.slowdowns = Slowdowns(self)
        self.admission = Admission(self)
        self.accounts = Accounts(self)
        self.loop_thread: events.LoopThreadSeen | None = None
        self.outputs = Outputs(self)
        self.cache = Cache(self)
        self.prefixes: PrefixCache | None = None
        self.recovery = Recovery(self)
        self._last_heard = 0

    def labelled(self, *pairs: tuple[str, str | int]) -> Labels:
        return self.labels + pairs

    def row(self, id: str) -> Row:
        device, _, host = self.cache.holders.get(id, NOTHING)
        request = self.requests.get(id)
        prompt_tokens, outputs = (request.prompt_tokens, self.outputs.of(request)) if request else (None, 0)
        return Row(prompt_tokens, outputs, device, host)

    def running_step(self) -> Step | None:
        """The step that the engine is in. Asynchronous scheduling has two in flight, and can leave a spare one."""
        awaited = list(filter(self._is_awaited, self.steps.in_flight.values()))
        return next((step for step in awaited if self.ranks_in(step)), awaited[0] if awaited else None)

    def ranks_in(self, step: Step) -> list[int]:
        return sorted(self.ranks.keys() - step.returned)

    def has_work(self) -> bool:
        return self.has_queued_work or self.running_step() is not None

    def has_had_company(self, since: int) -> bool:
        """Another engine of its process has been at work, as when `generate()` is called on several threads."""
        others = (each.steps for each in self._engines if each is not self and each.scheduler_pid == self.scheduler_pid)
        return any(steps.in_flight or steps.last_progress > since for steps in others)

    def is_held_up(self, time: int) -> bool:
        """Its scheduler has work and is silent, so it has not read what the front end has sent meanwhile."""
        return not self.has_ended and time - self._last_heard >= HELD_UP_NS and self.has_work()

    def _is_awaited(self, step: Step) -> bool:
        if not step.returned and self.steps.workers_are_heard:
            return True
        if self.queues and self.queues.is_resting and not (step.returned and self.ranks_in(step)):
            return False  # its output is read when the pause ends
        return not self.requests.keys().isdisjoint(step.requests)

    def forget(self, id: str, computed_tokens: int, time: int) -> None:
        """Its scheduler no longer has this request."""
        self.outputs.forget(id)
        self.admission.leave(id)
        self.requests.pop(id, None)
        if self.prefixes is not None:
            self.prefixes.left(id, computed_tokens, time, has_ended=True)

    def scheduler_ended(self, time: int) -> None:
        self.steps.close(time)
        self.loop.end(time)
        self.slowdowns.close()
        self.cache.forget_holders()
        for request in list(self.open_requests.by_id.values()):
            if request.engine is self:
                self.open_requests.end(request, time)

    def _scheduled(self, event: events.StepScheduled, time: int, pid: int) -> None:
        self.scheduler_pid, self._last_heard = pid, time
        if event.prefill_tokens is not None:  # a plain module has no loop
            self.loop.scheduled(event.began, time, self.steps.clock.is_pipelined and bool(self.steps.in_flight))
        self.steps.scheduled(event, time)

    def _executed(self, event: events.StepExecuted, time: int, pid: int) -> None:
        self.ranks[event.rank] = pid
        self.steps.executed(event)
        if pid == self.scheduler_pid:
            self.loop.launched_in_loop(event.end)
        self.observer.step_executed(self, event, pid)

    def _completed(self, event: events.StepCompleted, time: int, pid: int) -> None:
        if self.prefixes is not None:
            self.prefixes.settle(time)
        step = self.steps.completed(event, time)
        self.outputs.step_completed(event, step.requests if step else (), time)
        self._rest_if_starved(time)

    def _rest_if_starved(self, time: int) -> None:
        """A loop that spins while its requests wait for blocks or a peer is not short of host time."""
        if self.loop.is_starved and not self.steps.in_flight:
            self.loop.work_changed(False, time)

    def _queues_changed(self, event: events.QueuesChanged, time: int, pid: int) -> None:
        self.scheduler_pid, self._last_heard = pid, time
        if self.queues is None:
            for mode in ("recompute",) if event.swapped is None else ("recompute", "swap"):
                self.totals.preemptions[mode] += 0
        if not self.has_queued_work:
            self.has_had_work_since = time
        is_empty = event.is_empty
        has_work = not (is_empty or event.is_resting)
        if self.queues and self.queues.is_resting and self.queues.running:
            self.accounts.rested(self.steps.clock.rest_began, time)
        if has_work != self.has_queued_work or self.queues is None:
            self.loop.work_changed(has_work, time)
            self._rest_if_starved(time)
            self.steps.clock.work_changed(has_work, time)
            self.slowdowns.interrupt()
        self.queues, self.has_queued_work = event, has_work
        self.accounts.room_changed(time)
        if is_empty:
            self.recovery.emptied(time)

    def find_or_add(self, id: str, prompt_tokens: int | None, time: int) -> Request:
        """One whose arrival was missed has only a row, and is never reported."""
        if (request := self.requests.get(id)) is None:
            request = Request.arriving(id, self, time)
            request.prompt_tokens, request.incomplete = prompt_tokens, True
            if len(self.requests) < MAX_REQUESTS:
                self.requests[id] = request
        return request

    def reported(self, id: str) -> Request | None:
        request = self.requests.get(id)
        return request if request is not None and request.queued is not None else None

    def _received(self, event: events.RequestReceived, time: int, pid: int) -> None:
        self.front_end_pids.add(pid)
        self.open_requests.received(self, event, time, pid)

    def _queued(self, event: events.RequestQueued, time: int, pid: int) -> None:
        if event.request in self.cache.retained:
            self.cache.release(event.request, time)
        self.forget(event.request, 0, time)
        was_idle = not self.requests and not self.steps.in_flight
        request = self.requests[event.request] = self.open_requests.queued(self, event, time)
        self.admission.queued(request)
        if was_idle and request.sent is not None and request.server_pid not in (None, pid):
            self.slowdowns.work_lay_unread(time - max(request.sent, self._last_heard))

    def _split(self, event: events.RequestSplit, time: int, pid: int) -> None:
        self.roles.add(event.half)
        if event.half == "prefill":
            self.totals.expired_leases[""] += 0
        if request := self.requests.get(event.request):
            request.split = event

    def _admitted(self, event: events.RequestAdmitted, time: int, pid: int) -> None:
        request = self.find_or_add(event.request, event.prompt_tokens, time)
        self.admission.leave(event.request)
        if request.queued is not None and request.is_waiting:
            request.admit(event, time)
            self.outputs.expect_first_token(event.request, event.step)

    def _preempted(self, event: events.RequestPreempted, time: int, pid: int) -> None:
        self.totals.preemptions[event.mode] += 1
        self.steps.leave(event.request)
        if self.prefixes is not None:
            self.prefixes.left(event.request, event.computed_tokens, time, has_ended=False)
        if request := self.reported(event.request):
            request.preempt(event, time)
            self.admission.preempted(request, event)
        self.observer.preempted(self, event, request, time)

    def _measured(self, event: events.RequestMeasured, time: int, pid: int) -> None:
        if request := self.reported(event.request):
            request.measured = event
            self.totals.tokens["input"] += event.prompt_tokens or 0
            self.totals.tokens["output"] += event.output_tokens

    def _finished(self, event: events.RequestFinished, time: int, pid: int) -> None:
        id, request = event.request, self.reported(event.request)
        if id in self.cache.retained:  # its end is recorded again after a gap
            return
        if request is not None:
            self.accounts.finished(request, time)
        self.steps.leave(id)
        self.forget(id, event.computed_tokens, time)
        self.cache.request_finished(id, request, time)
        if request is not None:
            request.finished, request.finished_at = event, time
            request.stop_computing(event.computed_tokens)
            self.open_requests.end(request, time)
        elif self.recovery.has_had_gap:
            self.observer.request_lost()

    def _handed_on(self, event: events.OutputsHandedOn, time: int, pid: int) -> None:
        """Requests whose scheduler is on another host are counted there."""
        self.totals.server_nanoseconds["detokenize"] += event.worked
        by_id = self.open_requests.by_id
        for request in filter(None, map(by_id.get, event.firsts)):
            request.first_output = time
            if request.first_token is not None and not request.incomplete:
                self.observer.first_token(request, time)
        if (example := by_id.get(event.example or "")) is not None and example.queued is not None:
            for gap, count in event.gaps:
                self.observer.next_tokens(example.engine, gap, count, example)

    def _child_killed(self, event: events.ChildKilled, time: int, pid: int) -> None:
        for engine in self._engines:
            if engine.instance == self.instance:
                engine.killed_child = engine.killed_child or (event.pid, event.name)

    def _discarded(self, event: events.EngineDiscarded, time: int, pid: int) -> None:
        self.pids.discard(pid)
        self.has_ended |= not self.has_work()  # with work left, its process's end may yet be a crash

    def _loop_thread_seen(self, event: events.LoopThreadSeen, time: int, pid: int) -> None:
        self.loop_thread = event

    def _described(self, event: events.EngineDescribed, time: int, pid: int) -> None:
        self.descriptions[event.topic] = event.values
        if role := {"kv_producer": "prefill", "kv_consumer": "decode"}.get(str(event.values.get("kv_role"))):
            self.roles.add(role)
        if isinstance(stages := event.values.get("pipeline_parallel_size"), int):
            self.steps.clock.set_stages(stages)

    def _nothing_scheduled(self, event: events.NothingScheduled, time: int, pid: int) -> None:
        self.slowdowns.interrupt()
        self.accounts.nothing_scheduled(time)
        self.loop.is_starved = True
        self._rest_if_starved(time)

    def _pool_changed(self, event: events.PoolChanged, time: int, pid: int) -> None:
        self.cache.pool_changed(event)
        if self.prefixes is not None:
            self.prefixes.pool_changed()
        if self.admission.waiting:
            self.accounts.room_changed(time)

    def _prefixes_described(self, event: events.PrefixCacheDescribed, time: int, pid: int) -> None:
        self.prefixes = self.prefixes or PrefixCache(self, event)

    def _limits_described(self, event: events.LimitsDescribed, time: int, pid: int) -> None:
        self.admission.limits = event

    def _block_sized(self, event: events.BlockSized, time: int, pid: int) -> None:
        self.cache.block_bytes = event.bytes

    def _bytes_changed(self, event: events.CacheBytesChanged, time: int, pid: int) -> None:
        self.cache.bytes = event


# Each is called with the engine, the event, its time and the process that recorded it.
HANDLERS: dict[type[events.Event], Callable[[Engine, Any, int, int], None]] = {
    events.StepScheduled: Engine._scheduled,
    events.StepExecuted: Engine._executed,
    events.StepCompleted: Engine._completed,
    events.QueuesChanged: Engine._queues_changed,
    events.Snapshot: lambda engine, event, time, _: engine.recovery.snapshot(event, time),
    events.RequestReceived: Engine._received,
    events.RequestQueued: Engine._queued,
    events.RequestSplit: Engine._split,
    events.LeasesRenewed: lambda engine, event, time, _: engine.cache.renew(event.seconds, time),
    events.RequestAdmitted: Engine._admitted,
    events.RequestPreempted: Engine._preempted,
    events.RequestMeasured: Engine._measured,
    events.RequestFinished: Engine._finished,
    events.RequestAnswered: lambda engine, event, time, pid: engine.open_requests.answered(event, time, pid),
    events.RequestHandedOn: lambda engine, event, time, _: engine.open_requests.handed_on(event.request, time),
    events.ServerReplied: lambda engine, event, time, _: engine.open_requests.replied(event, time),
    events.OutputsHandedOn: Engine._handed_on,
    events.RequestsHeld: lambda engine, event, time, _: engine.admission.hold(event.reasons, time),
    events.NothingScheduled: Engine._nothing_scheduled,
    events.PrefixCacheDescribed: Engine._prefixes_described,
    events.BlocksHashed: lambda engine, event, *_: engine.prefixes.hashed(event) if engine.prefixes else None,
    events.BlocksEvicted: lambda engine, event, *_: engine.prefixes.evicted(event.blocks) if engine.prefixes else None,
    events.PrefixCacheReset: lambda engine, *_: engine.prefixes.reset() if engine.prefixes else None,
    events.LimitsDescribed: Engine._limits_described,
    events.ChildKilled: Engine._child_killed,
    events.EngineDiscarded: Engine._discarded,
    events.LoopThreadSeen: Engine._loop_thread_seen,
    events.EngineDescribed: Engine._described,
    events.BlockSized: Engine._block_sized,
    events.CacheBytesChanged: Engine._bytes_changed,
    events.BlockTablesDescribed: lambda engine, event, *_: engine.cache.tables_described(event),
    events.BlocksChanged: lambda engine, event, time, _: engine.cache.blocks_changed(event, time),
    events.PoolChanged: Engine._pool_changed,
    events.PoolMiscounted: lambda engine, event, *_: engine.cache.miscounted(event),
    events.EmptySlotsMeasured: lambda engine, event, *_: engine.cache.empty_slots_measured(event),
    events.BlocksMoved: lambda engine, event, *_: engine.cache.blocks_moved(event.to_host, event.to_device),
}
