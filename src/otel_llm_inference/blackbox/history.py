"""What a record's journals say of each engine's last steps."""

import sys
from collections import Counter, deque
from collections.abc import Collection, Iterable
from copy import copy
from dataclasses import dataclass, field

from otel_llm_inference.journal import events
from otel_llm_inference.journal.tail import Tail
from otel_llm_inference.state import merging
from otel_llm_inference.state.crashes import Crash
from otel_llm_inference.state.engine import Engine, Row
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.observer import Observer
from otel_llm_inference.state.preparation import Task
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.server_loops import Loop
from otel_llm_inference.state.steps import novelty, suspects
from otel_llm_inference.state.steps.step import Step

MAX_AHEAD = 16
MAX_ENDED = 8


@dataclass
class PastStep:
    """One of the last steps, with its batch as it then was."""

    step: Step
    rows: dict[str, Row]
    preempted: list[str]
    requests: dict[str, Request]  # those that are known. The scheduler forgets each when it ends


@dataclass
class History:
    """One engine's last steps."""

    engine: Engine
    first_wanted: int
    epoch: int = 0  # add it to a time for the wall clock
    steps: dict[int, PastStep] = field(default_factory=dict)
    running: Step | None = None  # the step that it was in at the end
    has_crashed: bool = False
    device_fault: str = ""
    suspects: list[int] = field(default_factory=list)  # the steps that may have caused that fault, the likeliest first
    open_work: list[str] = field(default_factory=list)  # the innermost last
    frozen_servers: list[Loop] = field(default_factory=list)
    was_stopped: bool = False
    preempted: list[str] = field(default_factory=list)  # since the last step
    # The last to end, each with the step before its end and the most device blocks that it held.
    ended: deque[tuple[events.RequestFinished, int, int]] = field(default_factory=lambda: deque(maxlen=MAX_ENDED))

    def members(self, past: PastStep) -> list[novelty.Member]:
        return novelty.members_of(past.step, past.requests, self.engine.steps.precedents)

    def unusual(self) -> list[str]:
        """What was new in the likeliest suspect, as far as the journals reach back."""
        if not self.suspects or (past := self.steps.get(self.suspects[0])) is None:
            return []
        return novelty.in_words(past.step, self.members(past), self.engine.steps.precedents)

    @property
    def was_at_work(self) -> bool:
        last = self.steps.get(self.engine.steps.number)
        in_step = last is not None and not (last.step.is_complete or last.step.returned)
        has_work = in_step or bool(self.open_work or self.frozen_servers) or self.engine.scheduler.has_queued_work
        return has_work and not self.was_stopped


class _Histories(Observer):
    """The observer that keeps each engine's history."""

    wants_causes = False

    def __init__(self, first_wanted: dict[str, int], epochs: dict[int, int]) -> None:
        self._first_wanted, self._epochs = first_wanted, epochs
        self.by_engine: dict[str, History] = {}
        self.after_events = {
            events.EngineSeen: self._engine_seen,
            events.EngineStopping: self._engine_stopping,
            events.ProcessEnding: self._process_ending,
            events.BlocksChanged: lambda event, *_: _update_rows(self.by_engine[event.engine]),
        }

    def fold_failed(self, error: Exception) -> None:
        if not isinstance(error, KeyError):  # which means that the journal that introduced an engine is missing
            raise error

    def engine_added(self, engine: Engine) -> None:
        self.by_engine[engine.key] = History(engine, self._first_wanted.get(engine.key, 0))

    def step_scheduled(self, engine: str, step: Step) -> None:
        history = self.by_engine[engine]
        preempted, history.preempted = history.preempted, []
        if step.number >= history.first_wanted:
            rows = {id: history.engine.row(id) for id in sorted(step.requests)}
            known = history.engine.scheduler.requests
            history.steps[step.number] = PastStep(step, rows, preempted, {id: known[id] for id in rows if id in known})

    def preempted(self, event: events.RequestPreempted, request: Request | None, time: int) -> None:
        self.by_engine[event.engine].preempted.append(event.request)

    def request_finished(self, event: events.RequestFinished, request: Request | None) -> None:
        past = self.by_engine[event.engine]
        past.ended.append((event, past.engine.steps.number, request.occupancy.device_peak if request else 0))

    def crashed(self, engine: Engine, crash: Crash, time: int) -> None:
        """The state goes on to end the steps in flight as errors, and a record shows how far each had got."""
        history = self.by_engine[engine.key]
        history.running, history.has_crashed = engine.steps.running(), True
        history.device_fault, history.suspects = crash.device_fault, [each.number for each in crash.suspects]
        for number in history.steps.keys() & engine.steps.in_flight.keys():
            history.steps[number].step = copy(history.steps[number].step)

    def _engine_seen(self, event: events.EngineSeen, time: int, pid: int) -> None:
        history = self.by_engine[event.engine]
        history.epoch = history.epoch or self._epochs[pid]

    def _process_ending(self, event: events.ProcessEnding, time: int, pid: int) -> None:
        for history in self.by_engine.values():
            if pid in history.engine.pids and not history.has_crashed:
                history.device_fault = history.device_fault or event.device_fault

    def _engine_stopping(self, event: events.EngineStopping, time: int, pid: int) -> None:
        self.by_engine[event.engine].was_stopped = event.error_type is None


def _update_rows(history: History) -> None:
    """The blocks that requests gain for a step are recorded after it."""
    engine = history.engine
    if (newest := history.steps.get(engine.steps.number)) and not newest.step.is_complete:
        for id, row in newest.rows.items():
            if (now := engine.row(id)).device_blocks:
                newest.rows[id] = row._replace(device_blocks=now.device_blocks, host_blocks=now.host_blocks)


def _note_last_steps(history: History) -> None:
    steps = history.engine.steps
    history.running = steps.running()
    history.device_fault = history.device_fault or suspects.device_fault(steps)
    history.suspects = [each.number for each in suspects.of_crash(steps, bool(history.device_fault), False)]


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


def of_engines(journals: Collection[Tail], steps: int) -> list[History]:
    recorded = (event for journal in journals for record in journal.records for event in record.events)
    histories = _Histories(_first_wanted(recorded, steps), {each.pid: each.epoch for each in journals})
    launch = Launch(histories)
    for records, _ in merging.slices([merging.Backlog(each.records) for each in journals], sys.maxsize):
        launch.feed(records)
    for key, history in histories.by_engine.items():
        if not history.has_crashed:  # the reporter may have known it from a process's end, which no journal has
            _note_last_steps(history)
        history.frozen_servers = [it for it in launch.server_loops.fatally_blocked() if it.engine is history.engine]
        history.open_work = [
            work.began.name if isinstance(work, Task) else f"a {work.began.kind} compile"
            for work in launch.preparation.open.values()
            if work.engine == key
        ]
    return list(histories.by_engine.values())
