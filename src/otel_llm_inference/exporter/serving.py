"""Routes one engine's serving facts to the subjects that they concern."""

from collections.abc import Sequence

from otel_llm_inference.exporter.buckets import Coverage
from otel_llm_inference.exporter.cache import Cache
from otel_llm_inference.exporter.engine import Engine
from otel_llm_inference.exporter.metrics import Metrics
from otel_llm_inference.exporter.outputs import Outputs
from otel_llm_inference.exporter.preemptions import Preemptions
from otel_llm_inference.exporter.queues import Queues
from otel_llm_inference.exporter.ranks import Ranks
from otel_llm_inference.exporter.request import Request
from otel_llm_inference.exporter.requests import Requests
from otel_llm_inference.exporter.spans import Spans
from otel_llm_inference.exporter.step import Step, id_list
from otel_llm_inference.exporter.steps import Steps
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.roster import Roster
from otel_llm_inference.schema import attr
from otel_llm_inference.settings import Settings

HELD_UP_NS = 1_000_000_000


class Serving:
    def __init__(self, engine: Engine, requests: Requests, settings: Settings, spans: Spans, metrics: Metrics) -> None:
        self.engine = engine
        self.requests = requests
        self.queues = Queues(engine, metrics)
        self.preemptions = Preemptions(engine, spans, metrics)
        self._coverage = Coverage(engine, metrics)
        self.steps = Steps(engine, settings.step_spans, self.preemptions, self._coverage, spans, metrics)
        self.cache = Cache(engine, settings.top_requests, spans, metrics)
        self._outputs = Outputs(engine, requests.live, metrics)
        self._ranks = Ranks(engine, settings.step_spans, spans, metrics)
        self.roster = Roster()
        self._metrics = metrics
        self._has_gap = self._has_had_gap = False
        self._last_heard = 0

    def feed(self, fact: events.Event, time: int, pid: int) -> None:
        self.roster.feed(fact)
        match fact:
            case events.StepScheduled():
                self.engine.scheduler_pid, self._last_heard = pid, time
                for request in filter(None, map(self.requests.live.get, fact.left)):
                    if request.first_step is not None:  # else it only has the id of the one that left
                        request.last_step = fact.number - 1
                self.steps.scheduled(fact, time)
            case events.StepExecuted():
                self.engine.ranks[fact.rank] = pid
                self.steps.executed(fact)
                self._ranks.executed(fact, pid)
            case events.StepCompleted():
                self.steps.completed(fact.number, time)
                self._outputs.step_completed(fact, time)
            case events.PoolChanged():
                self.cache.pool_changed(fact)
            case events.CacheBytesChanged():
                self.cache.bytes = fact
            case events.HoldingsChanged():
                for id, blocks in fact.blocks.items():
                    self.cache.holding_changed(id, blocks, time)
                    if (held := self._request(id)) and held.finished is None:
                        held.occupancy.change(time, blocks)
            case events.QueuesChanged():
                self.engine.scheduler_pid, self._last_heard = pid, time
                if self.queues.latest is None:
                    self.preemptions.start_at_zero(can_swap=fact.swapped is not None)
                self.queues.changed(fact, time)
                if self._has_gap and not (fact.running or fact.waiting or fact.swapped):
                    self._resynchronise(set(), time)  # an idle engine has no next step in which to restate
            case events.BlocksMoved():
                self.cache.blocks_moved(fact)
            case events.BucketsDeclared():
                self._coverage.declared(fact)
            case events.BucketWarmed():
                self._coverage.warmed(fact)
            case events.EngineDescribed(topic="layout"):
                self.engine.layout = fact.values
            case events.BlockSized():
                self.engine.block_bytes = fact.bytes
            case events.Resynchronised():
                self._resynchronise(set(fact.requests), time)
                self.steps.forget_batch()
                self._outputs.forget_receivers()
            case events.RequestReceived():
                self.engine.front_end_pids.add(pid)
                self.requests.received(self.engine, fact, time)
            case events.RequestAnswered():
                self.requests.answered(fact, time)
            case events.RequestQueued():
                self.cache.request_queued(fact.request, time)
                self.requests.queued(self.engine, fact, time)
            case events.RequestAdmitted():
                if admitted := self._request(fact.request):
                    self.requests.admitted(admitted, fact, time)
                    self._outputs.expect(fact.request, fact.step)
            case events.RequestPreempted():
                self._preempted(fact, time)
            case events.RequestMeasured():
                if measured := self._request(fact.request):
                    self.requests.measured(measured, fact)
            case events.RequestFinished():
                self._finished(fact, time)

    def running_step(self) -> Step | None:
        """The step that the engine is in. Asynchronous scheduling has two in flight, and can leave a spare one."""
        awaited = list(filter(self._is_awaited, self.steps.in_flight.values()))
        return next((step for step in awaited if self.ranks_in(step)), awaited[0] if awaited else None)

    def has_work(self) -> bool:
        return self.queues.has_work or self.running_step() is not None

    def is_held_up(self, time: int) -> bool:
        """Its scheduler has work and is silent, so it has not read what the front end has sent meanwhile."""
        if self.engine.has_ended or time - self._last_heard < HELD_UP_NS:
            return False
        return self.has_work()

    def ranks_in(self, step: Step) -> list[int]:
        return sorted(self.engine.ranks.keys() - step.returned)

    def describe(self, step: Step) -> dict[str, AttributeValue]:
        known = step.describe() | (self.describe_requests(step.requests) if step.requests else {})
        known[attr.STEP_NUMBER] = step.scheduled.number
        if missing := self.ranks_in(step):
            known[attr.RANKS_NOT_RETURNED] = missing
        return known

    def describe_requests(self, requests: Sequence[str]) -> dict[str, AttributeValue]:
        known = id_list(requests)
        omitted = known.get(attr.REQUEST_IDS_OMITTED)
        rows = [self.roster.row(id) for id in (requests[:-omitted] if isinstance(omitted, int) else requests)]
        known[attr.PROMPT_LENGTHS] = [-1 if row.prompt_tokens is None else row.prompt_tokens for row in rows]
        known[attr.OUTPUT_LENGTHS] = [row.outputs for row in rows]
        if "device" in self.engine.tiers:
            known[attr.HELD_BLOCKS] = [row.device_blocks for row in rows]
        return known

    def overrun(self) -> None:
        self.steps.in_flight.clear()  # their ends may be among what was lost
        self._has_gap = self._has_had_gap = True
        for request in self.requests.live.values():
            request.incomplete = True

    def scheduler_ended(self, time: int) -> None:
        """The pools keep their last values; requests and their series end."""
        self.steps.close(time)
        self.cache.keep_only(set())
        self.requests.scheduler_ended(self.engine, time)

    def _is_awaited(self, step: Step) -> bool:
        if not step.returned and self.steps.workers_are_heard:
            return True
        if self.queues.is_resting and not (step.returned and self.ranks_in(step)):
            return False  # its output is read when the pause ends
        return not self.roster.prompts.keys().isdisjoint(step.requests)

    def _request(self, id: str) -> Request | None:
        request = self.requests.live.get(id)
        return request if request is not None and request.queued is not None else None

    def _preempted(self, fact: events.RequestPreempted, time: int) -> None:
        request = self._request(fact.request)
        self.preemptions.add(fact, time, request.ids if request else None, len(self.steps.batch))
        if request is not None:
            self.requests.preempted(request, fact, time)

    def _finished(self, fact: events.RequestFinished, time: int) -> None:
        request = self._request(fact.request)
        self._outputs.request_finished(fact.request)
        self.cache.request_finished(fact.request, request.ids if request else None, time)
        if request is not None and request.finished is None:  # an end is told again after a gap
            if fact.request in self.steps.batch and request.first_step is not None:
                request.last_step = self.steps.number
            self.requests.finished(request, fact, time)
        elif request is None and self._has_had_gap:
            self._metrics.dropped("request_lost")

    def _resynchronise(self, alive: set[str], time: int) -> None:
        self._has_gap = False
        self.cache.keep_only(alive)
        self.requests.keep_only(self.engine, alive, time)
