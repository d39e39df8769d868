"""Events in, spans and metrics out. It needs no journal, so a list of events is enough to test it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from otel_llm_inference.journal import events
from otel_llm_inference.journal.records import Record
from otel_llm_inference.log import logger
from otel_llm_inference.reporter.otel.metrics import Metrics, Reading
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.probes.forensics import Forensics
from otel_llm_inference.reporter.signals import readings
from otel_llm_inference.reporter.signals.compiles import Compiles
from otel_llm_inference.reporter.signals.crashes import KILLED, Crashes
from otel_llm_inference.reporter.signals.ended_series import EndedSeries
from otel_llm_inference.reporter.signals.input_dump import DumpCosts
from otel_llm_inference.reporter.signals.requests import Requests
from otel_llm_inference.reporter.signals.server import Server
from otel_llm_inference.reporter.signals.slowdowns import SlowdownExport
from otel_llm_inference.reporter.signals.stalls import Stalls
from otel_llm_inference.reporter.signals.startups import Startups
from otel_llm_inference.reporter.signals.steps import StepExport
from otel_llm_inference.reporter.signals.unheard import UnheardProcesses
from otel_llm_inference.schema import metric
from otel_llm_inference.settings import Settings
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.kv_cache.cache import Retained
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.observer import Observer
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.slowdowns.detector import Slowdown
from otel_llm_inference.state.steps.step import Step


class Exporter(Observer):
    def __init__(self, settings: Settings, spans: Spans, metrics: Metrics, forensics: Forensics | None = None) -> None:
        self.forensics = forensics
        self.launch = Launch(self)
        self.unheard = UnheardProcesses(metrics)
        self._settings = settings
        self._spans = spans
        self._metrics = metrics
        self._steps: dict[str, StepExport] = {}  # by engine, as are the stalls
        self._stalls: dict[str, Stalls] = {}
        self._requests = Requests(spans, metrics, settings)
        self._server = Server(self.launch, spans, metrics, bool(settings.keep_slow_seconds))
        self._slowdowns = SlowdownExport(self.launch, spans, metrics, forensics)
        self._crashes = Crashes(spans, metrics, forensics)
        self._startups = Startups(spans, metrics, self.launch.engines)
        self._compiles = Compiles(spans, metrics, self._steps, self._startups, self.launch.freezes)
        self._dump_costs = DumpCosts(metrics)
        self._ended_series = EndedSeries(self.launch.indexes, metrics, self._requests.tenants)
        self._endings: dict[int, str | None] = {}
        self._has_warned = False
        # These follow the fold.
        self._handlers: dict[type, Callable[[Any, int, int], None]] = {
            events.EngineSeen: self._engine_seen,
            events.EngineDescribed: self._engine_described,
            events.EngineStopping: self._engine_stopping,
            events.EngineLost: self._engine_lost,
            events.ProcessEnding: self._process_ending,
            events.StepTimedOnDevice: lambda event, *_: self._steps[event.engine].timed_on_device(event),
            events.LoopLagged: self._loop_lagged,
            events.RequestReceived: self._slowdowns.request_received,
            events.StackSampled: self._slowdowns.stack_sampled,
            events.RequestRejected: self._server.rejected,
            events.DumpWorked: self._dump_costs.worked,
            events.StartupBegan: self._startups.began,
            events.StartupEnded: self._startups.ended,
            events.TaskBegan: self._startups.task_began,
            events.TaskEnded: self._startups.task_ended,
            events.CompileBegan: self._compiles.began,
            events.CompileEnded: self._compiles.ended,
            events.BucketsDeclared: lambda event, *_: self._steps[event.engine].coverage.declared(event),
            events.BucketWarmed: lambda event, *_: self._steps[event.engine].coverage.warmed(event),
        }
        metrics.observe(self._observe)

    def feed(self, records: Iterable[Record]) -> None:
        launch, handlers = self.launch, self._handlers
        with self._metrics.lock:
            for record in records:
                time, pid = record.time, record.pid
                if record.missing:
                    self._metrics.dropped("overrun", record.lost)
                    self._contain(launch.gap, pid, time)
                for event in launch.with_introductions(record.events):
                    try:
                        launch.apply(event, time, pid)
                        if type(event) in handlers:
                            handlers[type(event)](event, time, pid)
                    except Exception:
                        self._count_error()

    def tick(self, time: int) -> None:
        self._contain(self._tick, time)
        self._contain(self._forget_ended, time)

    def was_frozen(self, start: int, end: int) -> None:
        """The reporter did not run between these times."""
        self._contain(self.launch.freezes.reporter_was_frozen, start, end)

    def is_behind(self, is_behind: bool) -> None:
        """Totals come first: ordinary requests' spans wait while the fold has a backlog."""
        for queue in self._spans.queues:
            queue.holds_ordinary_back = is_behind

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """Events fed in this block only rebuild the state: an earlier reporter has sent them."""
        with self._metrics.lock:
            self._spans.is_muted = True
            yield
            self._spans.is_muted = False
            self._metrics.restart()
            self._requests.tenants.restart()
            for engine in self.launch.engines.values():
                engine.totals.restart()
            self._metrics.dropped("reporter_replaced")

    def process_ended(self, pid: int | None, time: int) -> None:
        """With no pid, every process has."""
        if pid is not None:
            self._contain(self._look_for_crash, pid, time)
            self._contain(self.launch.process_ended, pid, time)
            self._contain(self._slowdowns.process_ended, pid)
            self._contain(self._dump_costs.process_ended, pid)
        self._contain(self._compiles.process_ended, pid, time)
        self._contain(self._startups.process_ended, pid, time)
        for steps in self._steps.values():
            if pid in (None, steps.engine.scheduler_pid):
                self._contain(steps.engine.scheduler_ended, time)
                self._contain(steps.preemptions.send_due, steps.engine.steps.number + 1, None)

    def processes_lost(self, count: int) -> None:
        self._metrics.dropped("process_lost", count)

    def close(self, time: int) -> None:
        self.process_ended(None, time)
        self._contain(self.launch.close_requests, time)
        self._contain(self._slowdowns.close)

    def step_scheduled(self, engine: Engine, step: Step) -> None:
        if (size := step.scheduled.size) is not None:
            self._metrics.record(metric.STEP_REQUESTS, engine.labels, size)

    def step_executed(self, engine: Engine, event: events.StepExecuted, pid: int) -> None:
        if event.number == 1:
            self._startups.engine_works(event.engine)
        if engine.scheduler_pid is None:
            self._steps[engine.key].ranks.executed(event, pid)

    def step_ended(self, engine: Engine, step: Step, start: int, end: int) -> None:
        self._steps[engine.key].ended(step, start, end)

    def time_halted(self, engine: Engine, start: int, end: int) -> int:
        return self._slowdowns.time_halted(engine, start, end)

    def slowdown_ended(self, engine: Engine, slowdown: Slowdown) -> None:
        self._slowdowns.ended(engine, slowdown)

    def first_token(self, request: Request, time: int) -> None:
        self._requests.first_token(request, time)

    def next_tokens(self, engine: Engine, gap: int, count: int, example: Request | None) -> None:
        self._requests.next_tokens(engine, gap, count, example)

    def preempted(self, engine: Engine, event: events.RequestPreempted, request: Request | None, time: int) -> None:
        self._steps[engine.key].preemptions.add(event, time, self._requests.ids_of(request))

    def request_closed(self, request: Request, end: int) -> None:
        self._requests.closed(request, end)

    def request_lost(self) -> None:
        self._metrics.dropped("request_lost")

    def blocks_evicted(self, engine: Engine, count: int, idle: int) -> None:
        self._metrics.record(metric.KV_EVICTION_IDLE, engine.labels, idle / 1e9, None, count)

    def lease_ended(self, retained: Retained, time: int) -> None:
        self._requests.lease_ended(retained, time)

    def blocks_retained(self, engine: Engine, retained: Retained, time: int, is_over: bool) -> None:
        self._requests.blocks_retained(engine, retained, time, is_over)

    def _contain(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            with self._metrics.lock:
                work(*arguments)
        except Exception:
            self._count_error()

    def _count_error(self) -> None:
        self._metrics.dropped("error")
        if not self._has_warned:
            self._has_warned = True
            logger.exception("The reporter failed on an event. It goes on, and counts any more as dropped.")

    def _tick(self, time: int) -> None:
        self._compiles.tick(time)
        self.launch.tick(time)
        self._slowdowns.tick(time)
        engines = self.launch.engines
        warming = {key for key, _ in self._startups.at_work()}
        # Data-parallel ranks may step together, so that all wait for the one that compiles.
        compiling = {engines[key].instance for key, _ in self._compiles.at_work() if key in engines}
        for key, stalls in self._stalls.items():
            is_preparing = key in warming or engines[key].instance in compiling
            stalls.tick(time, is_preparing or self.unheard.include_part_of(engines[key]))

    def _forget_ended(self, time: int) -> None:
        busy = {key for key, _ in self._startups.at_work() | self._compiles.at_work()}
        for engine in self.launch.forget_ended(time, busy):
            del self._stalls[engine.key]
            self._steps.pop(engine.key).preemptions.send_due(engine.steps.number + 1, None)
            self._ended_series.keep_totals(engine)
            self._slowdowns.forget(engine)
            self._compiles.forget(engine)
            self._crashes.forget(engine.instance)
            self._startups.silent_ranks.forget(engine.instance)
        self._ended_series.drop_delivered()

    def _observe(self) -> Iterator[Reading]:
        yield from readings.of_launch(self.launch, self._settings.top_requests)
        for key, steps in self._steps.items():
            yield from steps.coverage.readings()
            yield from self._stalls[key].readings()

    def _loop_lagged(self, event: events.LoopLagged, time: int, pid: int) -> None:
        self._server.lagged(event)
        self._slowdowns.loop_lagged(event, time, pid)

    def _process_ending(self, event: events.ProcessEnding, time: int, pid: int) -> None:
        self._endings[pid] = self._endings.get(pid) or event.error_type

    def _engine_stopping(self, event: events.EngineStopping, time: int, pid: int) -> None:
        engine = self.launch.engines[event.engine]
        is_for_all = pid in engine.front_end_pids and pid != engine.scheduler_pid  # its data-parallel engines too
        for steps in self._steps.values():
            if steps.engine is engine or (is_for_all and steps.engine.instance == engine.instance):
                self._crashes.engine_stopping(steps, event.error_type, pid, time)

    def _engine_lost(self, event: events.EngineLost, time: int, pid: int) -> None:
        self._crashes.engine_lost(self.launch.engines[event.engine].instance, time)

    def _look_for_crash(self, pid: int, time: int) -> None:
        if pid in self.unheard:  # nothing is known of how it ended
            self.unheard.count_as_lost(pid)
            self._endings[pid] = None
        ending, preparing = self._endings.pop(pid, KILLED), self._startups.at_work() | self._compiles.at_work()
        for key, steps in self._steps.items():
            self._crashes.process_ended(steps, pid, ending, (key, pid) in preparing, time)

    def _engine_seen(self, event: events.EngineSeen, time: int, pid: int) -> None:
        if event.engine not in self._steps:
            engine, settings = self.launch.engines[event.engine], self._settings
            self._steps[engine.key] = StepExport(engine, settings.step_spans, self._spans, self._metrics)
            self._stalls[engine.key] = Stalls(
                engine, settings.stall_seconds, self._spans, self._metrics, self.forensics
            )
            self._metrics.add(metric.CRASHES, engine.labels, 0)
            self._compiles.start_at_zero(engine)
            self._slowdowns.start_at_zero(engine)

    def _engine_described(self, event: events.EngineDescribed, time: int, pid: int) -> None:
        self._startups.silent_ranks.take(event, is_repeated=self._spans.is_muted)
