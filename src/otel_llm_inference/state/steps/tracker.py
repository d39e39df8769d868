"""One engine's batch, and its steps from when they are scheduled until every rank has returned."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from otel_llm_inference.journal import events
from otel_llm_inference.state.slowdowns.pace import Workload
from otel_llm_inference.state.steps.clock import StepClock
from otel_llm_inference.state.steps.step import Step

if TYPE_CHECKING:
    from otel_llm_inference.state.engine import Engine

MAX_IN_FLIGHT = 64
RANKS_WAIT_NS = 1_000_000_000
UNFINISHED = ("unfinished", "the process ended first")


class Steps:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.clock = StepClock()
        self.number = self.size = 0  # of the last that was scheduled
        self._last_whole = self._asides = 0  # the last step that took the whole batch, and how many did not
        self.in_flight: dict[int, Step] = {}
        self.last: Step | None = None
        self.last_progress = 0
        self.failed: Step | None = None  # unless a later step has gone well
        self.workers_are_heard = True  # of the last step that completed
        self._batch: dict[str, int] = {}  # in the order of joining: each one's context, less the step's number
        self._requests: tuple[str, ...] | None = ()  # shared by steps while the batch stays the same
        # Only one rank answers the scheduler, so a step can complete before the slowest has returned.
        self._completed: dict[int, tuple[Step, int]] = {}

    @property
    def last_failure(self) -> str | None:
        return self.failed.error[0] if self.failed and self.failed.error else None

    def leave(self, id: str) -> None:
        if id in self._batch:
            del self._batch[id]
            self._requests = None
            if (request := self._engine.requests.get(id)) and request.first_step is not None:
                request.last_step = max(request.last_step or 0, self._last_whole)

    def scheduled(self, event: events.StepScheduled, time: int) -> None:
        for id in event.left:
            self.leave(id)
        self._asides += event.is_aside
        if event.joined or self._requests is None:
            self._join(event.joined, event.number - self._asides)
            self._requests = tuple(self._batch)
        self.number, self.size = event.number, event.size or 0
        # After a gap the members are not known until the next snapshot.
        requests = self._requests if len(self._batch) == event.size else ()
        if event.is_aside:
            requests = tuple(event.prefills)
            for request in filter(None, map(self._engine.requests.get, requests)):
                request.last_step = event.number
        else:
            self._last_whole = event.number
        step = Step(event, event.number, event.prefill_tokens is None, time, requests, self._workload(event))
        self.last = self.in_flight[event.number] = step
        self._engine.cache.step_scheduled(requests, event.prefills, time)
        if len(self.in_flight) > MAX_IN_FLIGHT:
            self._end(self.in_flight.pop(next(iter(self.in_flight))), None)
        if event.prefill_tokens is not None and event.decode_tokens is not None:
            tokens = self._engine.totals.step_tokens
            tokens["prefill"] += event.prefill_tokens
            tokens["decode"] += event.decode_tokens
            self._engine.accounts.scheduled(step)
        self._engine.observer.step_scheduled(self._engine, step)

    def _join(self, ids: Sequence[str], number: int) -> None:
        for id in sorted(ids):
            request = self._engine.requests.get(id)
            self._batch[id] = ((request.prompt_tokens or 0) + request.outputs if request else 0) - number

    def _workload(self, event: events.StepScheduled) -> Workload:
        pairs, number = 0, event.number - self._asides
        for id, tokens in event.prefills.items():
            if (request := self._engine.requests.get(id)) is not None and id in self._batch:
                pairs += tokens * (request.prefilled + tokens // 2)
                request.prefilled += tokens
                self._batch[id] = request.prefilled - number
        members = [self._batch.get(id, 0) for id in event.prefills] if event.is_aside else self._batch.values()
        context = sum(members) + len(members) * number
        return Workload(event.prefill_tokens or 0, event.decode_tokens or 0, max(0, context), pairs)

    def restore_batch(self, batch: Sequence[str]) -> None:
        self._batch = {}
        self._join(batch, self.number - self._asides)
        self._requests = tuple(self._batch)
        if (last := self.in_flight.get(self.number)) and last.scheduled.size == len(batch):
            last.requests = self._requests

    def find(self, number: int) -> Step | None:
        return self.in_flight.get(number) or self._completed.get(number, (None,))[0]

    def executed(self, event: events.StepExecuted) -> None:
        self._engine.totals.rank_nanoseconds[event.rank] += event.end - event.start
        if step := self.find(event.number):
            if step.start is None or event.start < step.start:
                step.start = event.start
            if event.end > step.end:
                step.end = event.end
            step.returned[event.rank] = event.end - event.start
            step.buckets = step.buckets or event.buckets  # every rank pads alike
            if event.error is not None or step.is_plain:
                step.error, step.is_complete, self.last_progress = event.error, step.is_plain, event.end
                self.failed = (self.failed or step) if event.error else None
                self._completed.pop(event.number, None)
                self._end(self.in_flight.pop(event.number, step), event.end)
            elif len(step.returned) >= len(self._engine.ranks):
                self.last_progress = max(self.last_progress, event.end)
                if completed := self._completed.pop(event.number, None):
                    self._end(*completed)
        elif self.failed and self.failed.number == event.number:
            self.failed.returned[event.rank] = event.end - event.start

    def completed(self, event: events.StepCompleted, time: int) -> Step | None:
        number, self.last_progress = event.number, time
        if step := self.in_flight.pop(number, None):
            arrival = step.end or time
            if event.arrived:
                arrival = self.clock.arrival(step, event.arrived, self.in_flight.get(number + 1))
            step.times = self.clock.times(step, arrival)
            self._engine.loop.completed(step.end, event.awaited, event.arrived, time)
            verdict = self._engine.slowdowns.completed(step, *step.times, event.arrived or arrival)
            self._engine.accounts.completed(step, verdict)
            if self.clock.has_rested_in(step):  # the next step follows the rest, and not this one
                self._engine.slowdowns.interrupt()
            step.is_complete, self.workers_are_heard = True, bool(step.returned)
            if self.failed and self.failed.number < number:  # workers run ahead of the scheduler
                self.failed = None
            if 0 < len(step.returned) < len(self._engine.ranks):
                self._completed[number] = step, time
            else:
                self._end(step, time)
        return step

    def stop_waiting_for_ranks(self, time: float = math.inf) -> None:
        for number in [number for number, (_, since) in self._completed.items() if time - since > RANKS_WAIT_NS]:
            self._end(*self._completed.pop(number))

    def crashed(self, fatal: Step | None, error: Sequence[str], time: int) -> None:
        """End the fatal step, and any after it, as errors."""
        for number, step in list(self.in_flight.items()):
            if fatal is not None and number >= fatal.number:
                step.error, step.end = error, time
            step.incident = "crash"
            self._end(self.in_flight.pop(number), time)

    def close(self, time: int) -> None:
        self.stop_waiting_for_ranks()
        for number, step in list(self.in_flight.items()):
            if step.start is None and step.compiles:
                step.error = UNFINISHED
            self._end(self.in_flight.pop(number), time if step.error else None)

    def _end(self, step: Step, completion: int | None) -> None:
        if step.is_plain and step.start is not None:  # such calls run side by side
            step.times = step.start, step.end
        elif step.times is None and (end := step.end or completion):  # no result came
            step.times = (step.time, end) if step.is_plain else self.clock.times(step, end)
        if step.times is not None:
            start, end = step.times
            if step.compile_wait and (compiles := step.compile_wait.until(end)):
                start = min(start, compiles[0][0])  # a separate worker can begin before the last result is picked up
            self._engine.observer.step_ended(self._engine, step, start, end)
