"""The work that is not serving: start-ups, their tasks, and compiles."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from otel_llm_inference import ids
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal import events
from otel_llm_inference.schema import attr, span
from otel_llm_inference.state.freezes import Freezes
from otel_llm_inference.state.startup_failures import NOTICE_NS, Failures
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.tracker import UNFINISHED, Steps

LONG_COMPILE_NS = 5_000_000_000
MAX_REMEMBERED_STARTUPS = 256  # a program may start an engine for each batch
WARMUP_TASKS = span.WARMUP, span.WARMUP_PHASE


@dataclass
class Startup:
    """One start-up, which is the root of a trace."""

    began: events.StartupBegan
    pid: int
    last_work: int
    failures: Failures
    engine: str | None = None
    has_scheduler: bool = False
    waits: defaultdict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))  # outside its tasks
    given_up: tuple[int, Sequence[str]] | None = None  # when and with what error, while its cause may yet be noticed


@dataclass
class Task:
    """A stretch of start-up or warm-up work."""

    began: events.TaskBegan
    engine: str | None
    pid: int
    since: int
    time_in_phases: int = 0  # of the warm-up phases directly under it


@dataclass
class Compile:
    """One compile, or one capture of a graph."""

    began: events.CompileBegan
    engine: str | None
    pid: int
    since: int
    step: Step | None  # that waits for it
    is_nested: bool  # in another compile
    is_announced: bool = False

    @property
    def ids(self) -> SpanIds:
        return SpanIds(self.began.trace_id, self.began.span_id)


class PreparationObserver:
    """The notices of start-ups and compiles. An `error` is a type and a message."""

    def startup_ended(self, startup: Startup, end: int, error: Sequence[str] | None) -> None: ...

    def task_ended(self, task: Task, event: events.TaskEnded) -> None: ...

    def compile_is_long(self, compile: Compile, time: int) -> None:
        """It is still running."""

    def compile_ended(self, compile: Compile, event: events.CompileEnded, time: int) -> None: ...


class Preparation:
    """The start-ups, tasks and compiles of a launch that have begun and not ended."""

    def __init__(self, observer: PreparationObserver) -> None:
        self.open: dict[int, Task | Compile] = {}  # by span id, the innermost last
        self._observer = observer
        self._startups: dict[int, Startup] = {}  # by trace id
        self._ended_startups: deque[int] = deque(maxlen=MAX_REMEMBERED_STARTUPS)

    def tasks(self) -> list[Task]:
        return [each for each in self.open.values() if isinstance(each, Task)]

    def compiles(self) -> list[Compile]:
        return [each for each in self.open.values() if isinstance(each, Compile)]

    def is_task(self, span_id: int | None) -> bool:
        return isinstance(self.open.get(span_id or 0), Task)

    def tick(self, time: int, freezes: Freezes) -> None:
        for startup in list(self._startups.values()):
            if startup.given_up and time - startup.given_up[0] >= NOTICE_NS:
                self._end_startup(startup, *startup.given_up)
        for compile in self.compiles():
            is_long = freezes.elapsed(compile.began.start, time) >= LONG_COMPILE_NS
            if is_long and not (compile.is_announced or compile.is_nested):
                compile.is_announced = True
                self._observer.compile_is_long(compile, time)

    def abandon(self, work: Task | Compile, time: int) -> None:
        """Its process has ended."""
        if isinstance(work, Task):
            self.task_ended(events.TaskEnded(work.began.span_id, time, {}, UNFINISHED))
        else:
            failed = {attr.COMPILE_OUTCOME: "failed"}
            self.compile_ended(events.CompileEnded(work.began.span_id, True, failed, UNFINISHED), time)

    def abandon_startups(self, pid: int | None, time: int) -> None:
        """End those of a process that has ended; with no pid, all."""
        for startup in list(self._startups.values()):
            if startup.given_up:
                if pid is None:
                    self._end_startup(startup, *startup.given_up)
            elif pid in (None, startup.pid):
                was_ready = startup.has_scheduler and startup.failures.first() is None
                self._end_startup(startup, *((startup.last_work, None) if was_ready else (time, UNFINISHED)))

    def process_killed(self, pid: int, time: int) -> None:
        for startup in self._startups.values():
            startup.failures.killed(pid, time)

    def startup_began(self, event: events.StartupBegan, time: int, pid: int) -> None:
        self._startups[event.trace_id] = Startup(event, pid, time, Failures(event.trace_id))

    def startup_failed(self, event: events.StartupFailed, time: int, pid: int) -> None:
        if startup := self._startups.get(event.trace_id):
            startup.failures.raised(event, time, pid)

    def startup_waited(self, event: events.StartupWaited, time: int, pid: int) -> None:
        if startup := self._startups.get(event.trace_id):
            startup.failures.takes_part(pid)
            for kind, place, seconds in event.waits:
                startup.waits[kind, place] += seconds

    def startup_ended(self, event: events.StartupEnded, time: int) -> None:
        if startup := self._startups.get(event.trace_id):  # with several front ends, the first to be ready
            startup.engine = event.engine or startup.engine
            if event.error and (first := startup.failures.first()) and first.event.is_second_hand:
                startup.given_up = startup.given_up or (time, event.error)
            else:
                self._end_startup(startup, event.end or time, event.error)

    def engine_works(self, engine: str) -> None:
        """An engine with no front end on this host never says that it is ready."""
        for startup in list(self._startups.values()):
            if startup.engine == engine and not startup.given_up:
                self._end_startup(startup, startup.last_work, None)

    def _end_startup(self, startup: Startup, end: int, error: Sequence[str] | None) -> None:
        del self._startups[startup.began.trace_id]
        self._ended_startups.append(startup.began.trace_id)
        first = startup.failures.first() if error else None
        self._observer.startup_ended(startup, end, first.event.error if first else error)

    def task_began(self, event: events.TaskBegan, time: int, pid: int) -> None:
        self.open[event.span_id] = Task(event, event.engine, pid, time)
        if startup := self._startups.get(event.trace_id):
            startup.failures.takes_part(pid, rank=event.rank)

    def task_ended(self, event: events.TaskEnded) -> None:
        if not isinstance(task := self.open.pop(event.span_id, None), Task):
            return
        began = task.began
        if startup := self._startups.get(began.trace_id):
            startup.last_work = max(startup.last_work, event.end)
            startup.engine = began.engine or startup.engine
            startup.has_scheduler |= began.name == span.SCHEDULER_INIT and event.error is None
            startup.failures.takes_part(task.pid, str(event.attributes.get(attr.ROLE, "")))
            if event.error is None:
                startup.failures.went_on(task.pid)
        if began.name in WARMUP_TASKS and isinstance(above := self.open.get(began.parent_id or 0), Task):
            above.time_in_phases += event.end - began.start
        self._observer.task_ended(task, event)

    def compile_began(self, event: events.CompileBegan, steps: Steps | None, time: int, pid: int) -> None:
        """`steps` are those of the engine that the event names."""
        above = self.open.get(event.parent_id or 0)
        if isinstance(above, Compile):
            event = replace(event, stage=above.began.stage, trace_id=above.began.trace_id)
        elif event.stage == "warmup" and event.trace_id in self._ended_startups and not (above or event.step):
            # A worker in its own process learns that the engine is ready only from its first step.
            event = replace(event, stage="serving", parent_id=None, trace_id=ids.trace_of_compile(event.span_id))
        step = steps.in_flight.get(event.step or 0) if steps else None
        compile = self.open[event.span_id] = Compile(event, event.engine, pid, time, step, isinstance(above, Compile))
        if steps and step and not compile.is_nested:
            steps.compile_wait_of(step).compiles[compile.ids] = event.start, None

    def compile_ended(self, event: events.CompileEnded, time: int) -> None:
        if not isinstance(compile := self.open.pop(event.span_id, None), Compile):
            return
        step = compile.step
        if step and step.compile_wait and not compile.is_nested:
            step.compile_wait.compiles[compile.ids] = compile.began.start, time
            if not event.counted:
                del step.compile_wait.compiles[compile.ids]
        if event.counted:
            if step:
                step.compiles += 1
            self._observer.compile_ended(compile, event, time)
