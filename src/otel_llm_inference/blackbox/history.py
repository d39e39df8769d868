"""What a record's journals say of each engine's last steps."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from otel_llm_inference.journal import events
from otel_llm_inference.journal.tail import Tail
from otel_llm_inference.state.engine import Engine, Row
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.observer import Observer
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.steps.step import Step

MAX_AHEAD = 16
MAX_ENDED = 8


@dataclass
class PastStep:
    step: Step
    rows: dict[str, Row]
    preempted: list[str]


@dataclass
class History:
    engine: Engine
    epoch: int  # add it to a time for the wall clock
    first_wanted: int
    steps: dict[int, PastStep] = field(default_factory=dict)
    open_work: dict[int, str] = field(default_factory=dict)
    was_stopped: bool = False
    preempted: list[str] = field(default_factory=list)  # since the last step
    # The last to end, each with the step before its end and the most device blocks that it held.
    ended: deque[tuple[events.RequestFinished, int, int]] = field(default_factory=lambda: deque(maxlen=MAX_ENDED))

    @property
    def was_at_work(self) -> bool:
        last = self.steps.get(self.engine.steps.number)
        in_step = last is not None and not (last.step.is_complete or last.step.returned)
        return not self.was_stopped and (in_step or bool(self.open_work) or self.engine.has_queued_work)


class _Histories(Observer):
    def __init__(self, first_wanted: dict[str, int]) -> None:
        self._first_wanted = first_wanted
        self.launch = Launch(self)
        self.by_engine: dict[str, History] = {}

    def step_scheduled(self, engine: Engine, step: Step) -> None:
        history = self.by_engine[engine.key]
        preempted, history.preempted = history.preempted, []
        if step.number >= history.first_wanted:
            history.steps[step.number] = PastStep(step, {id: engine.row(id) for id in sorted(step.requests)}, preempted)

    def preempted(self, engine: Engine, event: events.RequestPreempted, request: Request | None, time: int) -> None:
        self.by_engine[engine.key].preempted.append(event.request)

    def feed(self, event: events.Event, time: int, journal: Tail) -> None:
        key = getattr(event, "engine", None)
        if key is not None and key not in self.by_engine and not isinstance(event, events.EngineSeen):
            return  # the journal that introduced it is missing
        if isinstance(event, events.RequestFinished):
            past = self.by_engine[event.engine]
            request = past.engine.requests.get(event.request)
            past.ended.append((event, past.engine.steps.number, request.occupancy.device_peak if request else 0))
        self.launch.apply(event, time, journal.pid)
        match event, self.by_engine.get(key or ""):
            case events.EngineSeen(engine=key), None:
                self.by_engine[key] = History(self.launch.engines[key], journal.epoch, self._first_wanted.get(key, 0))
            case events.BlocksChanged(), History() as history:
                _update_rows(history)
            case events.EngineStopping() as stopping, History() as history:
                history.was_stopped = stopping.error_type is None
            case events.TaskBegan() as task, History() as history:
                history.open_work[task.span_id] = task.name
            case events.CompileBegan() as compile, History() as history:
                history.open_work[compile.span_id] = f"a {compile.kind} compile"
            case events.TaskEnded(span_id=ended) | events.CompileEnded(span_id=ended), _:
                for each in self.by_engine.values():
                    each.open_work.pop(ended, None)


def _update_rows(history: History) -> None:
    """The blocks that requests gain for a step are recorded after it."""
    engine = history.engine
    if (newest := history.steps.get(engine.steps.number)) and not newest.step.is_complete:
        for id, row in newest.rows.items():
            if (now := engine.row(id)).device_blocks:
                newest.rows[id] = row._replace(device_blocks=now.device_blocks, host_blocks=now.host_blocks)


def _first_wanted(recorded: Iterable[events.Event], steps: int) -> dict[str, int]:
    """The fatal step need not be the last: a scheduler can run ahead of its workers."""
    last: Counter[str] = Counter()
    completed: dict[str, int] = {}
    for event in recorded:
        if isinstance(event, events.StepScheduled):
            last[event.engine] = event.number
            if event.prefill_tokens is not None:  # a plain module's calls are never said to be complete
                completed.setdefault(event.engine, event.number - 1)
        elif isinstance(event, events.StepCompleted):
            completed[event.engine] = event.number
    return {key: end + 1 - max(steps, min(MAX_AHEAD, end - completed.get(key, end))) for key, end in last.items()}


def of_engines(journals: Iterable[Tail], steps: int) -> list[History]:
    merged = sorted(((record, each) for each in journals for record in each.records), key=lambda pair: pair[0].time)
    histories = _Histories(_first_wanted((event for record, _ in merged for event in record.events), steps))
    for record, journal in merged:
        if record.missing:
            histories.launch.gap(journal.pid, record.time)
        for event in record.events:
            histories.feed(event, record.time, journal)
    return list(histories.by_engine.values())
