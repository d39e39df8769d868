"""Events in, spans and metrics out. It needs no journal, so a list of events is enough to test it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from otel_llm_inference.journal import events
from otel_llm_inference.journal.records import Record
from otel_llm_inference.log import logger
from otel_llm_inference.reporter.otel.metrics import Metrics, Reading
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.probes.forensics import Forensics
from otel_llm_inference.reporter.probes.thread_pools import PoolProbe
from otel_llm_inference.reporter.probes.threads import ThreadProbe
from otel_llm_inference.reporter.signals import readings, slowdowns
from otel_llm_inference.reporter.signals.compiles import CompileSignals
from otel_llm_inference.reporter.signals.ended_series import EndedSeries
from otel_llm_inference.reporter.signals.incidents import Incidents
from otel_llm_inference.reporter.signals.losses import DumpCosts, UnheardProcesses
from otel_llm_inference.reporter.signals.requests import RequestSignals
from otel_llm_inference.reporter.signals.server import Server
from otel_llm_inference.reporter.signals.startups import StartupSignals
from otel_llm_inference.reporter.signals.steps import StepSignals
from otel_llm_inference.schema import metric
from otel_llm_inference.settings import Settings
from otel_llm_inference.state.crashes import Crash
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.kv_cache.cache import Retained
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.observer import Observer
from otel_llm_inference.state.preparation import Compile, Startup, Task
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.server_loops import ServerStall
from otel_llm_inference.state.slowdowns.causes import Cause
from otel_llm_inference.state.slowdowns.slowdown import Slowdown
from otel_llm_inference.state.speculation import Stretch
from otel_llm_inference.state.stalls import Stall
from otel_llm_inference.state.steps.step import Step


class Exporter(Observer):
    """The reporter's state, and its observer: it passes each notice on to the signals that it concerns."""

    def __init__(self, settings: Settings, spans: Spans, metrics: Metrics, forensics: Forensics | None = None) -> None:
        self.forensics = forensics
        self.launch = launch = Launch(self, settings.stall_seconds)
        self._engines = launch.engines
        self._settings, self._spans, self._metrics = settings, spans, metrics
        self._probe = ThreadProbe(launch, forensics) if forensics else None
        self._pools = PoolProbe(launch) if forensics else None
        self._steps: dict[str, StepSignals] = {}  # by engine
        self._requests = RequestSignals(spans, metrics, settings)
        self._incidents = Incidents(launch, spans, metrics, forensics)
        self._startups = StartupSignals(launch.engines, spans, metrics)
        self._compiles = CompileSignals(launch, self._steps, spans, metrics)
        self._unheard, self._dump_costs = UnheardProcesses(metrics), DumpCosts(metrics)
        self._ended_series = EndedSeries(launch.turnover.indexes, metrics, self._requests.tenants)
        self._has_warned = False
        server = Server(launch, spans, metrics, self._requests, bool(settings.keep_slow_seconds))
        self.after_events = {
            events.EngineDescribed: lambda event, *_: self._startups.silent_ranks.take(event, spans.is_muted),
            events.StepExecuted: lambda event, _, pid: self._steps[event.engine].executed(event, pid),
            events.StepTimedOnDevice: lambda event, *_: self._steps[event.engine].timed_on_device(event),
            events.BucketsDeclared: lambda event, *_: self._steps[event.engine].coverage.declared(event),
            events.BucketWarmed: lambda event, *_: self._steps[event.engine].coverage.warmed(event),
            events.WarmupLeftGap: lambda event, *_: self._steps[event.engine].gaps.add(event),
            events.LoopLagged: lambda event, *_: server.lagged(event),
            events.RequestRejected: server.rejected,
            events.DumpWorked: self._dump_costs.worked,
        }
        metrics.observe(self._readings)

    # What the follower says

    def feed(self, records: Sequence[Record]) -> None:
        with self._metrics.lock:
            if self._probe and records:
                self._contain(self._probe.read_past, records[-1].time)
            self.launch.feed(records)

    def tick(self, time: int) -> None:
        with self._metrics.lock:
            if self._probe:
                self._contain(self._probe.read)
            self.launch.tick(time)
            if self._probe:
                self._contain(self._probe.sample_slow_engines, time)
            if self._pools:
                self._contain(self._pools.read, time)
            self._contain(self._requests.keep_worst_ttft, time)
            self._contain(self._ended_series.drop_delivered)

    def was_frozen(self, start: int, end: int) -> None:
        """The reporter did not run between these times."""
        with self._metrics.lock:
            self.launch.freezes.reporter_was_frozen(start, end)

    def journals_are_emptied(self, pids: Collection[int], time: int) -> None:
        self.launch.unheard = set(pids)
        self._unheard.update(pids, time)

    def is_behind(self, is_behind: bool) -> None:
        """Totals come first: ordinary requests' spans wait while the fold has a backlog."""
        for queue in self._spans.queues:
            queue.holds_ordinary_back = is_behind
        if self._spans.history:
            self._spans.history.is_held_back = is_behind

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """Events fed in this block only rebuild the state: an earlier reporter has sent them."""
        with self._metrics.lock:
            self._spans.is_muted = True
            yield
            self._spans.is_muted = False
            self._metrics.restart()
            self._requests.tenants.restart()
            self.launch.restart_counts()
            self._metrics.dropped("reporter_replaced")

    def process_ended(self, pid: int, time: int) -> None:
        with self._metrics.lock:
            self.launch.process_ended(pid, time)
            self._unheard.process_ended(pid)
            self._dump_costs.process_ended(pid)

    def processes_lost(self, count: int) -> None:
        self._metrics.dropped("process_lost", count)

    def close(self, time: int) -> None:
        with self._metrics.lock:
            self.launch.close(time)
            self._contain(self._requests.keep_worst_ttft, None)

    def _contain(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except Exception as error:
            self.fold_failed(error)

    def _readings(self) -> Iterator[Reading]:
        yield from readings.of_launch(self.launch, self._settings.top_requests)
        for steps in self._steps.values():
            yield from steps.coverage.readings()

    # What the state says

    def fold_failed(self, error: Exception) -> None:
        self._metrics.dropped("error")
        if not self._has_warned:
            self._has_warned = True
            logger.error("The reporter failed on an event. It goes on, and counts any more as dropped.", exc_info=error)

    def events_missed(self, next_record: Record) -> None:
        self._metrics.dropped("overrun", next_record.lost)

    def engine_added(self, engine: Engine) -> None:
        """A counter that is born at 1 shows no increase, so the first of its kind would raise no alert."""
        self._steps[engine.key] = StepSignals(engine, self._settings.step_spans, self._spans, self._metrics)
        self._incidents.start_at_zero(engine)
        self._compiles.start_at_zero(engine)
        slowdowns.start_at_zero(engine, self._metrics)

    def scheduler_ended(self, engine: Engine) -> None:
        self._steps[engine.key].preemptions.send_due(engine.steps.number + 1, None)
        self._steps[engine.key].cost_model.send()

    def engine_forgotten(self, engine: Engine) -> None:
        del self._steps[engine.key]
        self._ended_series.keep_totals(engine)
        self._incidents.forget(engine)
        self._compiles.forget(engine)
        self._startups.silent_ranks.forget(engine.instance)

    def startup_ended(self, startup: Startup, end: int, error: Sequence[str] | None) -> None:
        self._startups.ended(startup, end, error)

    def task_ended(self, task: Task, event: events.TaskEnded) -> None:
        self._startups.task_ended(task, event)

    def compile_is_long(self, compile: Compile, time: int) -> None:
        self._compiles.announce(compile, time)

    def compile_ended(self, compile: Compile, event: events.CompileEnded, time: int) -> None:
        self._compiles.ended(compile, event, time)

    def step_scheduled(self, engine: str, step: Step) -> None:
        if (size := step.scheduled.size) is not None:
            self._metrics.record(metric.STEP_REQUESTS, self._engines[engine].labels, size)

    def step_ended(self, engine: str, step: Step, start: int, end: int) -> None:
        self._steps[engine].ended(step, start, end)

    def speculated(self, engine: str, stretch: Stretch) -> None:
        self._steps[engine].outputs.speculated(stretch)

    def logits_corrupted(self, engine: str, step: Step, nans: dict[str, int], time: int) -> None:
        self._steps[engine].outputs.corrupted(step, nans, time)

    def slowdown_diagnosed(self, engine: str, slowdown: Slowdown, cause: Cause) -> None:
        gpus = self._engines[engine].scheduler.gpus
        throttling = self._probe.throttling.since(slowdown.start, gpus) if self._probe else {}
        slowdowns.send(self._engines[engine], slowdown, cause, throttling, self._spans, self._metrics)

    def stall_began(self, engine: Engine, stall: Stall, time: int) -> None:
        self._incidents.stall_began(engine, stall, time)

    def stall_ended(self, engine: Engine, stall: Stall, time: int) -> None:
        self._incidents.stall_ended(engine, stall, time)

    def server_stall_began(self, stall: ServerStall, time: int) -> None:
        self._incidents.server_stall_began(stall, time)

    def server_stall_ended(self, stall: ServerStall, time: int, has_recovered: bool) -> None:
        self._incidents.server_stall_ended(stall, time, has_recovered)

    def crashed(self, engine: Engine, crash: Crash, time: int) -> None:
        self._steps[engine.key].send_last_unsent()
        if not self._spans.is_muted:
            self._incidents.crashed(engine, crash, time)

    def first_token(self, request: Request, time: int) -> None:
        self._requests.first_token(self._engines[request.engine], request, time)

    def next_tokens(self, engine: str, gap: int, count: int, example: Request | None) -> None:
        self._requests.next_tokens(self._engines[engine], gap, count, example)

    def preempted(self, event: events.RequestPreempted, request: Request | None, time: int) -> None:
        steps = self._steps[event.engine]
        steps.preemptions.add(event, time, self._requests.ids_of(steps.engine, request))

    def request_closed(self, engine: Engine, request: Request, end: int) -> None:
        self._requests.closed(engine, request, end)

    def request_lost(self) -> None:
        self._metrics.dropped("request_lost")

    def blocks_evicted(self, engine: str, count: int, idle: int) -> None:
        self._metrics.record(metric.KV_EVICTION_IDLE, self._engines[engine].labels, idle / 1e9, None, count)

    def lease_ended(self, engine: str, retained: Retained, time: int) -> None:
        self._requests.lease_ended(self._engines[engine], retained, time)

    def blocks_retained(self, engine: str, retained: Retained, time: int, is_over: bool) -> None:
        self._requests.blocks_retained(self._engines[engine], retained, time, is_over)
