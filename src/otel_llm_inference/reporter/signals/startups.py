"""The start-up trace: its root, and the tasks under it."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from otel_llm_inference import text
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal import events
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.signals import descriptions
from otel_llm_inference.reporter.signals.silent_ranks import SilentRanks
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.steps.tracker import UNFINISHED

MAX_REMEMBERED = 256  # a program may start an engine for each batch


@dataclass
class _Startup:
    began: events.StartupBegan
    pid: int
    last_work: int
    engine: str | None = None
    has_scheduler: bool = False


@dataclass
class _Task:
    began: events.TaskBegan
    pid: int
    time_in_phases: int = 0


class Startups:
    def __init__(self, spans: Spans, metrics: Metrics, engines: Mapping[str, Engine]) -> None:
        self._spans = spans
        self._metrics = metrics
        self._engines = engines
        self.silent_ranks = SilentRanks(engines)
        self._startups: dict[int, _Startup] = {}
        self._tasks: dict[int, _Task] = {}
        self._over: deque[int] = deque(maxlen=MAX_REMEMBERED)

    def is_open(self, task_id: int | None) -> bool:
        return task_id in self._tasks

    def at_work(self) -> set[tuple[str | None, int]]:
        return {(task.began.engine, task.pid) for task in self._tasks.values()}

    def is_over(self, trace_id: int) -> bool:
        return trace_id in self._over

    def began(self, event: events.StartupBegan, time: int, pid: int) -> None:
        self._startups[event.trace_id] = _Startup(event, pid, time)

    def ended(self, event: events.StartupEnded, time: int, pid: int) -> None:
        if event.error is None and (engine := self._engines.get(event.engine or "")):
            engine.has_ended = False  # a program may start an engine again after it has died
        if startup := self._startups.get(event.trace_id):  # with several front ends, the first to be ready
            startup.engine = event.engine or startup.engine
            self._close(startup, event.end or time, event.error)

    def task_began(self, event: events.TaskBegan, time: int, pid: int) -> None:
        self._tasks[event.span_id] = _Task(event, pid)

    def task_ended(self, event: events.TaskEnded, time: int, pid: int) -> None:
        task = self._tasks.pop(event.span_id, None)
        if task is None:
            return
        began, engine = task.began, self._engines.get(task.began.engine or "")
        attributes = {**descriptions.of_process(engine, task.pid, began.rank), **event.attributes}
        ids = SpanIds(began.trace_id, began.span_id)
        self._spans.send(began.name, ids, began.parent_id, began.start, event.end, attributes, event.error)
        if startup := self._startups.get(began.trace_id):
            startup.last_work = max(startup.last_work, event.end)
            startup.engine = began.engine or startup.engine
            startup.has_scheduler |= began.name == span.SCHEDULER_INIT and event.error is None
        if engine is not None and began.name in (span.WARMUP, span.WARMUP_PHASE):
            if above := self._tasks.get(began.parent_id or 0):
                above.time_in_phases += event.end - began.start
            phase = [(attr.PHASE, str(attributes[attr.PHASE]))] if attr.PHASE in attributes else []
            seconds = (event.end - began.start - task.time_in_phases) / 1e9
            self._metrics.record(metric.WARMUP_DURATION, engine.labelled(*phase), seconds, ids)

    def engine_works(self, engine: str) -> None:
        """An engine with no front end on this host never says that it is ready."""
        for startup in list(self._startups.values()):
            if startup.engine == engine:
                self._close(startup, startup.last_work, None)

    def process_ended(self, pid: int | None, time: int) -> None:
        """Close what the process left open; with no pid, what any process did."""
        for task in reversed(list(self._tasks.values())):
            if pid in (None, task.pid):
                self.task_ended(events.TaskEnded(task.began.span_id, time, {}, UNFINISHED), time, task.pid)
        for startup in list(self._startups.values()):
            if pid in (None, startup.pid):
                self._close(startup, *((startup.last_work, None) if startup.has_scheduler else (time, UNFINISHED)))

    def _close(self, startup: _Startup, time: int, error: Sequence[str] | None) -> None:
        began = self._startups.pop(startup.began.trace_id).began
        self._over.append(began.trace_id)
        engine = self._engines.get(startup.engine or "")
        attributes = {**engine.attributes, attr.ENGINE_VERSION: engine.seen.version} if engine else {}
        attributes |= self.silent_ranks.describe(engine) if engine else {}
        if engine and (settings := engine.descriptions.get("settings")):
            attributes[attr.ENGINE_SETTINGS] = [text.encodable(f"{name}={value}") for name, value in settings.items()]
        self._spans.send(
            span.STARTUP, SpanIds(began.trace_id, began.span_id), None, began.start, time, attributes, error
        )
