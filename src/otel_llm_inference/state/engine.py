"""One scheduler and its workers: who it is, and which of its parts each of its events goes to."""

from collections.abc import Callable, Collection, Container, Iterator
from typing import Any, NamedTuple

from otel_llm_inference import text
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.schema import attr
from otel_llm_inference.schema.parts import PARTS, THREAD_WAITS
from otel_llm_inference.state.attribution.admission import Admission
from otel_llm_inference.state.attribution.attribution import Attribution
from otel_llm_inference.state.freezes import Freezes
from otel_llm_inference.state.indexes import Identity
from otel_llm_inference.state.kv_cache.cache import NOTHING, Cache, CacheObserver
from otel_llm_inference.state.kv_cache.prefixes.cache import PrefixCache
from otel_llm_inference.state.kv_cache.prefixes.peers import Peers
from otel_llm_inference.state.requests.open_requests import MAX_REQUESTS, OpenRequests
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.scheduler import Scheduler
from otel_llm_inference.state.slowdowns.detector import Detector, Verdict
from otel_llm_inference.state.slowdowns.diagnosis import Diagnosis
from otel_llm_inference.state.speculation import Speculation, SpeculationObserver
from otel_llm_inference.state.steps.faulty_outputs import FaultObserver, FaultyOutputs
from otel_llm_inference.state.steps.lockstep import Lockstep
from otel_llm_inference.state.steps.loop_time import LoopTime
from otel_llm_inference.state.steps.outputs import OutputObserver, Outputs
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.tracker import StepObserver, Steps
from otel_llm_inference.state.totals import Totals
from otel_llm_inference.state.waste import Waste

HELD_UP_NS = 1_000_000_000
Labels = tuple[tuple[str, str | int], ...]


class EngineObserver(StepObserver, OutputObserver, FaultObserver, SpeculationObserver, CacheObserver):
    """The notices of an engine and its parts. Each `engine` is an engine's key."""

    # Without them, no step is judged slow and the prefix cache is not modelled, which saves much of the fold's time.
    wants_causes = True

    def step_scheduled(self, engine: str, step: Step) -> None: ...

    def preempted(self, event: events.RequestPreempted, request: Request | None, time: int) -> None: ...

    def request_finished(self, event: events.RequestFinished, request: Request | None) -> None:
        """Its scheduler has done with it. It closes once its front end has too."""

    def request_lost(self) -> None:
        """A request's start or end was in a gap."""


class Row(NamedTuple):
    """One request's line in a listing of a batch."""

    prompt_tokens: int | None
    outputs: int
    device_blocks: int
    host_blocks: int


class Engine:
    """The state of one engine. It owns its parts, and each part knows only those that are made before it."""

    def __init__(
        self,
        seen: events.EngineSeen,
        identity: Identity,
        open_requests: OpenRequests,
        all_steps: Collection[Steps],
        peers: Peers,
        diagnosis: Diagnosis,
        freezes: Freezes,
        observer: EngineObserver,
    ) -> None:
        self.seen, self.key, self.instance, self.index = seen, seen.engine, seen.instance, identity.number
        self.labels: Labels = (
            (attr.ENGINE_NAME, identity.name),
            (attr.ENGINE_INDEX, identity.number),
            (attr.MODEL, identity.model),
            *([(attr.DATA_PARALLEL_RANK, seen.data_parallel_rank)] if seen.data_parallel_rank else []),
        )
        self.attributes: dict[str, AttributeValue] = dict(self.labels)
        self.attributes |= {attr.ENGINE_NAME: seen.name, attr.MODEL: text.name(seen.model)}  # never `other` on a span
        self.pids: set[int] = set()  # the live processes that have introduced it
        self.front_end_pids: set[int] = set()
        self.has_ended = self.is_replaced = False
        self.killed_child: tuple[int, str] | None = None  # for whose death its front end kills the other processes
        self.may_have_missed_ends = self.has_had_gap = self._awaits_snapshot = False
        self._observer = observer

        self.open_requests = open_requests  # of its whole instance
        self.scheduler = scheduler = Scheduler(self.key, self.instance)
        self.totals = totals = Totals()
        self.cache = Cache(scheduler, totals, freezes, observer)
        self.prefixes: PrefixCache | None = None
        self._peers = peers
        self.outputs = Outputs(scheduler, totals, observer)
        self.speculation = Speculation(self.key, totals, observer)
        self.steps = Steps(scheduler, totals, observer)
        self.faulty_outputs = FaultyOutputs(self.steps, totals, observer)
        self.loop = LoopTime(totals.activity_nanoseconds)
        self.slowdowns = Detector(self.steps, self.loop, all_steps, diagnosis)
        self.lockstep = Lockstep(seen.data_parallel_rank, self.steps, self.slowdowns.expect_of_ranks)
        self.waste = Waste(scheduler, totals)
        self.admission = Admission(scheduler, self.cache, self.outputs)
        self.attribution = Attribution(open_requests, self.steps, self.cache, self.admission, self.slowdowns)

    def labelled(self, *pairs: tuple[str, str | int]) -> Labels:
        return self.labels + pairs

    def row(self, id: str) -> Row:
        device, _, host = self.cache.holders.get(id, NOTHING)
        request = self.scheduler.requests.get(id)
        prompt_tokens, outputs = (request.prompt_tokens, self.outputs.of(request)) if request else (None, 0)
        return Row(prompt_tokens, outputs, device, host)

    def is_held_up(self, time: int) -> bool:
        """Its scheduler has work and is silent, so it has not read what the front end has sent meanwhile."""
        return not self.has_ended and time - self.scheduler.last_heard >= HELD_UP_NS and self.steps.has_work()

    def tick(self, time: int) -> None:
        self.cache.tick(time)
        if not self.has_ended:
            self.loop.tick(time)
            self.attribution.tick(time)
            self.lockstep.tick()
        self.steps.stop_waiting_for_ranks(time)
        self.slowdowns.tick(time)
        self.speculation.tick(time, self.slowdowns.cost)

    def scheduler_ended(self, time: int) -> None:
        self.steps.close(time)
        self.loop.end(time)
        self.slowdowns.close()
        self.speculation.close(self.slowdowns.cost)
        self.cache.forget_holders()
        self._peers.remove(self.key)

    # Steps

    def _scheduled(self, event: events.StepScheduled, time: int, pid: int) -> None:
        self.scheduler.pid, self.scheduler.last_heard = pid, time
        if event.prefill_tokens is not None:  # a plain module has no loop
            self.loop.scheduled(event.began, time, self.steps.clock.is_pipelined and bool(self.steps.in_flight))
        step = self.steps.scheduled(event, time)
        self.cache.step_scheduled(step.requests, event.prefills, time)
        if event.prefill_tokens is not None and event.decode_tokens is not None:
            self.totals.step_tokens["prefill"] += event.prefill_tokens
            self.totals.step_tokens["decode"] += event.decode_tokens
            self.attribution.scheduled(step)
        self._observer.step_scheduled(self.key, step)

    def _executed(self, event: events.StepExecuted, time: int, pid: int) -> None:
        self.scheduler.ranks[event.rank] = pid
        self.steps.executed(event)
        if pid == self.scheduler.pid:
            self.loop.launched_in_loop(event.end)

    def _completed(self, event: events.StepCompleted, time: int, pid: int) -> None:
        if self.prefixes is not None:
            self.prefixes.eviction.settle(time)
        if timed := self.steps.result_arrived(event, time):
            step, start, end, picked_up = timed
            if wait_ended := self.steps.clock.wait_ended:
                self.loop.waited_in_launch(wait_ended)
            self.loop.completed(step.end, event.awaited, event.arrived, time)
            company = self.lockstep.completed(step, start, end) if self.lockstep.has_peers else None
            if self._observer.wants_causes:
                verdict = self.slowdowns.judge(step, max(start, step.device_free), end, picked_up)
            else:
                verdict = Verdict(start, end, 0, 0, False, False)
            self.attribution.completed(step, verdict, company)
            if self.speculation.is_on:
                self.speculation.step_completed(step, start, end, self.slowdowns.cost)
            if self.steps.clock.has_rested_in(step):  # the next step follows the rest, and not this one
                self.slowdowns.interrupt()
            self.steps.complete(step, time)
        self.outputs.step_completed(event, step.requests if timed else (), time)
        self._rest_if_starved(time)

    def _nothing_scheduled(self, event: events.NothingScheduled, time: int, pid: int) -> None:
        self.slowdowns.interrupt()
        self.attribution.nothing_scheduled(time)
        self.loop.is_starved = True
        self._rest_if_starved(time)

    def _rest_if_starved(self, time: int) -> None:
        """A loop that spins while its requests wait for blocks or a peer is not short of host time."""
        if self.loop.is_starved and not self.steps.in_flight:
            self.loop.work_changed(False, time)

    def queues_changed(self, event: events.QueuesChanged, time: int, pid: int) -> None:
        scheduler, before = self.scheduler, self.scheduler.queues
        scheduler.pid, scheduler.last_heard = pid, time
        if before is None:
            for mode in ("recompute",) if event.swapped is None else ("recompute", "swap"):
                self.totals.preemptions[mode] += 0
        if not scheduler.has_queued_work:
            scheduler.has_had_work_since = time
        has_work = not (event.is_empty or event.is_resting)
        if before and before.is_resting and before.running:
            self.attribution.rested(self.steps.clock.rest_began, time)
        if has_work != scheduler.has_queued_work or before is None:
            self.loop.work_changed(has_work, time)
            self._rest_if_starved(time)
            self.steps.clock.work_changed(has_work, time)
            self.slowdowns.interrupt()
        scheduler.queues, scheduler.has_queued_work = event, has_work
        self.attribution.room_changed(time)

    # Requests

    def free_id(self, id: str, time: int) -> None:
        """A new request has this id, so whatever had it before is gone."""
        if id in self.cache.retained:
            self.cache.release(id, time)
        if id in self.scheduler.requests or self.has_had_gap:
            self.forget(id, 0, time)

    def queued(self, request: Request, was_idle: bool, time: int, pid: int) -> None:
        self.scheduler.requests[request.id] = request
        self.admission.queued(request)
        if was_idle and request.sent is not None and request.server_pid not in (None, pid):
            self.slowdowns.work_lay_unread(time - max(request.sent, self.scheduler.last_heard))

    def _split(self, event: events.RequestSplit, time: int, pid: int) -> None:
        self.scheduler.roles.add(event.half)
        if event.half == "prefill":
            self.totals.expired_leases[""] += 0
        if request := self.scheduler.requests.get(event.request):
            request.split = event

    def _sampling_described(self, event: events.SamplingDescribed, time: int, pid: int) -> None:
        if request := self.scheduler.requests.get(event.request):
            request.sampling = event

    def _held(self, event: events.RequestsHeld, time: int, pid: int) -> None:
        for request, is_parked in self.admission.hold(event.reasons, time):
            if is_parked:
                self.attribution.parked(request, time)
            else:
                self.attribution.unparked(request, time)

    def _admitted(self, event: events.RequestAdmitted, time: int, pid: int) -> None:
        request = self._find_or_add(event.request, event.prompt_tokens, time)
        self.admission.leave(event.request)
        if request.queued is None or not request.is_waiting:
            return
        if self.prefixes is not None:
            self._peers.admit(self.seen, self.prefixes, request, event, self.steps.size, time)
        tokens_again = request.admit(event, self.totals, time)
        self.attribution.admitted(request, event.step, tokens_again, time)
        self.outputs.expect_first_token(event.request, event.step)

    def _preempted(self, event: events.RequestPreempted, time: int, pid: int) -> None:
        self.totals.preemptions[event.mode] += 1
        self.steps.leave(event.request)
        if self.prefixes is not None:
            self.prefixes.left(event.request, event.computed_tokens, time, has_ended=False)
        if request := self.scheduler.reported(event.request):
            request.preempt(event, self.totals, time)
            self.attribution.preempted(request, time)
            self.admission.preempted(request, event)
        self._observer.preempted(event, request, time)

    def _measured(self, event: events.RequestMeasured, time: int, pid: int) -> None:
        if request := self.scheduler.reported(event.request):
            request.measured = event
            self.totals.tokens["input"] += event.prompt_tokens or 0
            self.totals.tokens["output"] += event.output_tokens

    def finished(self, event: events.RequestFinished, time: int) -> Request | None:
        """Return the request, if it is one that is reported."""
        id, request = event.request, self.scheduler.reported(event.request)
        self._observer.request_finished(event, request or self.scheduler.requests.get(id))
        if id in self.cache.retained:  # its end is recorded again after a gap
            return None
        if request is not None:
            self.attribution.finished(request, time)
        self.steps.leave(id)
        self.forget(id, event.computed_tokens, time)
        self.cache.request_finished(id, request, time)
        if request is not None:
            request.finish(event, self.totals, time)
        elif self.has_had_gap:
            self._observer.request_lost()
        return request

    def count_closed(self, request: Request) -> None:
        """Add to the totals what is known only once both sides have done with a request."""
        if request.is_session and request.first_step is not None and request.input_tokens is not None:
            later_chunks = request.input_tokens - (request.prompt_tokens or 0)
            self.totals.tokens["input"] += later_chunks
            if self.prefixes is not None:
                self.totals.misses["other"] += later_chunks
        self.faulty_outputs.closed(request)
        self.waste.closed(request)
        if account := request.whole_account:
            spent = self.totals.part_nanoseconds
            if not spent:
                spent.update({part: 0 for part in PARTS if part not in THREAD_WAITS})
            for part, amount in account.parts.items():
                spent[part] += round(amount)

    def forget(self, id: str, computed_tokens: int, time: int) -> None:
        """Its scheduler no longer has this request."""
        self.outputs.forget(id)
        self.admission.leave(id)
        self.scheduler.requests.pop(id, None)
        if self.prefixes is not None:
            self.prefixes.left(id, computed_tokens, time, has_ended=True)

    def _find_or_add(self, id: str, prompt_tokens: int | None, time: int) -> Request:
        """One whose arrival was missed has only a row, and is never reported."""
        requests = self.scheduler.requests
        if (request := requests.get(id)) is None:
            request = Request.arriving(id, self.key, time)
            request.prompt_tokens, request.incomplete = prompt_tokens, True
            if len(requests) < MAX_REQUESTS:
                requests[id] = request
        return request

    def _outputs_handed_on(self, event: events.OutputsHandedOn, time: int, pid: int) -> None:
        self.totals.server_nanoseconds["detokenize"] += event.worked
        self.outputs.handed_on(event, self.open_requests.by_id, time)

    # Gaps in the journal, and the snapshots that put the state right again

    def gap(self, time: int) -> None:
        self.steps.in_flight.clear()
        self.loop.gap(time)
        self.slowdowns.interrupt()
        self.attribution.gap()
        self.cache.gap()
        self.outputs.interrupt()
        self.has_had_gap = self._awaits_snapshot = self.may_have_missed_ends = True

    def forget_all_but(self, live: Container[str], time: int) -> Iterator[Request]:
        """The scheduler's other requests have ended unseen. Each is given as it is forgotten."""
        self.may_have_missed_ends = False
        for request in [each for id, each in self.scheduler.requests.items() if id not in live]:
            self.forget(request.id, request.prompt_tokens or 0, time)
            request.incomplete = True
            yield request

    def restore(self, snapshot: events.Snapshot, time: int) -> None:
        for id, (prompt_tokens, outputs) in snapshot.started.items():
            self.outputs.restore(self._find_or_add(id, prompt_tokens, time), outputs)
        if self._awaits_snapshot:
            for request in self.scheduler.requests.values():  # the steps since the gap had no known batch
                request.incomplete = True
        if self._awaits_snapshot or snapshot.live is not None:
            self._awaits_snapshot = False
            self.steps.restore_batch(snapshot.batch)
            self.cache.restore(snapshot.blocks, time)

    def restore_as_idle(self, time: int) -> None:
        """Where a snapshot has put the blocks right since the gap, those still held are leases or leaks, and stay."""
        if self._awaits_snapshot:
            self.restore(events.Snapshot(self.key, ()), time)
        else:
            self.steps.restore_batch(())

    # Descriptions and gauges

    def _described(self, event: events.EngineDescribed, time: int, pid: int) -> None:
        self.scheduler.descriptions[event.topic] = event.values
        if role := {"kv_producer": "prefill", "kv_consumer": "decode"}.get(str(event.values.get("kv_role"))):
            self.scheduler.roles.add(role)
        if isinstance(stages := event.values.get("pipeline_parallel_size"), int):
            self.steps.clock.set_stages(stages)

    def _discarded(self, event: events.EngineDiscarded, time: int, pid: int) -> None:
        self.pids.discard(pid)
        self._peers.remove(self.key)
        self.has_ended |= not self.steps.has_work()  # with work left, its process's end may yet be a crash

    def _loop_thread_seen(self, event: events.LoopThreadSeen, time: int, pid: int) -> None:
        self.scheduler.loop_thread = event.native_id

    def _pool_changed(self, event: events.PoolChanged, time: int, pid: int) -> None:
        self.cache.pool_changed(event)
        if self.prefixes is not None:
            self.prefixes.eviction.pool_changed()
        if self.admission.waiting:
            self.attribution.room_changed(time)

    def _prefixes_described(self, event: events.PrefixCacheDescribed, time: int, pid: int) -> None:
        if self.prefixes is None and self._observer.wants_causes:
            self.prefixes = PrefixCache(event, self.scheduler, self.cache, self.totals, self._observer)

    def _limits_described(self, event: events.LimitsDescribed, time: int, pid: int) -> None:
        self.admission.limits = event

    def _block_sized(self, event: events.BlockSized, time: int, pid: int) -> None:
        self.cache.block_bytes = event.bytes

    def _bytes_changed(self, event: events.CacheBytesChanged, time: int, pid: int) -> None:
        self.cache.bytes = event


# Each is called with the engine, the event, its time and the process that recorded it.
ENGINE_HANDLERS: dict[type[events.Event], Callable[[Engine, Any, int, int], None]] = {
    events.StepScheduled: Engine._scheduled,
    events.StepExecuted: Engine._executed,
    events.StepCompleted: Engine._completed,
    events.DraftsVerified: lambda engine, event, *_: engine.speculation.verified(event),
    events.LogitsCorrupted: lambda engine, event, time, _: engine.faulty_outputs.corrupted(event, time),
    events.NothingScheduled: Engine._nothing_scheduled,
    events.InputsEncoded: lambda engine, event, *_: engine.steps.inputs_encoded(event),
    events.SamplingDescribed: Engine._sampling_described,
    events.RequestSplit: Engine._split,
    events.RequestsHeld: Engine._held,
    events.RequestAdmitted: Engine._admitted,
    events.RequestPreempted: Engine._preempted,
    events.RequestMeasured: Engine._measured,
    events.OutputsHandedOn: Engine._outputs_handed_on,
    events.EngineDescribed: Engine._described,
    events.EngineDiscarded: Engine._discarded,
    events.LoopThreadSeen: Engine._loop_thread_seen,
    events.GpuSeen: lambda engine, event, *_: engine.scheduler.gpus.update({event.rank: event.uuid}),
    events.TokensRepeated: lambda engine, event, *_: engine.waste.tokens_repeated(event),
    events.ClientsLeftWaiting: lambda engine, event, time, _: engine.waste.clients_left_waiting(event, time),
    events.ThreadPoolSeen: lambda engine, event, _, pid: engine.waste.pools.update({pid: event}),
    events.LimitsDescribed: Engine._limits_described,
    events.PrefixCacheDescribed: Engine._prefixes_described,
    events.BlocksHashed: lambda engine, event, *_: engine.prefixes.hashed(event) if engine.prefixes else None,
    events.BlocksEvicted: lambda engine, event, *_: engine.prefixes.evicted(event.blocks) if engine.prefixes else None,
    events.PrefixCacheReset: lambda engine, *_: engine.prefixes.eviction.reset() if engine.prefixes else None,
    events.BlockSized: Engine._block_sized,
    events.CacheBytesChanged: Engine._bytes_changed,
    events.BlockTablesDescribed: lambda engine, event, *_: engine.cache.tables_described(event),
    events.BlocksChanged: lambda engine, event, time, _: engine.cache.blocks_changed(event, time),
    events.LeasesRenewed: lambda engine, event, time, _: engine.cache.renew(event.seconds, time),
    events.PoolChanged: Engine._pool_changed,
    events.PoolMiscounted: lambda engine, event, *_: engine.cache.miscounted(event),
    events.EmptySlotsMeasured: lambda engine, event, *_: engine.cache.empty_slots_measured(event),
    events.BlocksMoved: lambda engine, event, *_: engine.cache.blocks_moved(event.to_host, event.to_device),
}
