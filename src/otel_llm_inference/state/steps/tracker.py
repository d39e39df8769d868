"""One engine's batch, and its steps from when they are scheduled until every rank has returned."""

import math
from collections.abc import Sequence

from otel_llm_inference.journal import events
from otel_llm_inference.state.requests.compile_wait import CompileWait
from otel_llm_inference.state.scheduler import Scheduler
from otel_llm_inference.state.steps.batch import Batch
from otel_llm_inference.state.steps.clock import StepClock
from otel_llm_inference.state.steps.precedents import Precedents
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.workload import of_encoder
from otel_llm_inference.state.totals import Totals

MAX_IN_FLIGHT = 64
RANKS_WAIT_NS = 1_000_000_000
UNFINISHED = ("unfinished", "the process ended first")


class StepObserver:
    """The notice of a step's end."""

    def step_ended(self, engine: str, step: Step, start: int, end: int) -> None: ...


class Steps:
    """One engine's batch and its steps in flight."""

    def __init__(self, scheduler: Scheduler, totals: Totals, observer: StepObserver) -> None:
        self.scheduler, self._totals, self._observer = scheduler, totals, observer
        self.clock = StepClock()
        self.number = self.size = 0  # of the last that was scheduled
        self._last_whole = 0  # the last step that took the whole batch
        self.in_flight: dict[int, Step] = {}
        self.last: Step | None = None
        self.last_completed: Step | None = None
        self.last_progress = 0
        self.failed: Step | None = None  # unless a later step has gone well
        self.workers_are_heard = True  # of the last step that completed
        self.batch = Batch(scheduler.requests)
        self.precedents = Precedents()
        # Only one rank answers the scheduler, so a step can complete before the slowest has returned.
        self._completed: dict[int, tuple[Step, int]] = {}

    @property
    def last_failure(self) -> str | None:
        return self.failed.error[0] if self.failed and self.failed.error else None

    def running(self) -> Step | None:
        """The step that the engine is in. Asynchronous scheduling has two in flight, and can leave a spare one."""
        awaited = list(filter(self._is_awaited, self.in_flight.values()))
        return next((step for step in awaited if self.ranks_in(step)), awaited[0] if awaited else None)

    def ranks_in(self, step: Step) -> list[int]:
        """The ranks that have not returned from it."""
        return sorted(self.scheduler.ranks.keys() - step.returned)

    def has_work(self) -> bool:
        return self.scheduler.has_queued_work or self.running() is not None

    def _is_awaited(self, step: Step) -> bool:
        if not step.returned and self.workers_are_heard:
            return True
        queues = self.scheduler.queues
        if queues and queues.is_resting and not (step.returned and self.ranks_in(step)):
            return False  # its output is read when the pause ends
        return not self.scheduler.requests.keys().isdisjoint(step.requests)

    def compile_wait_of(self, step: Step) -> CompileWait:
        """The wait that the step's requests share, which begins with its first compile."""
        if step.compile_wait is None:
            step.compile_wait = CompileWait(step.number)
            for request in filter(None, map(self.scheduler.requests.get, step.requests)):
                request.compile_waits += (step.compile_wait,)
        return step.compile_wait

    def leave(self, id: str) -> None:
        if self.batch.leave(id) and (request := self.scheduler.requests.get(id)) and request.first_step is not None:
            request.last_step = max(request.last_step or 0, self._last_whole)

    def scheduled(self, event: events.StepScheduled, time: int) -> Step:
        for id in event.left:
            self.leave(id)
        self.number, self.size = event.number, event.size or 0
        step = self.batch.next_step(event, time)
        if event.is_aside:
            for request in filter(None, map(self.scheduler.requests.get, step.requests)):
                request.last_step = event.number
        else:
            self._last_whole = event.number
        self.last = self.in_flight[event.number] = step
        if len(self.in_flight) > MAX_IN_FLIGHT:
            self._end(self.in_flight.pop(next(iter(self.in_flight))), None)
        return step

    def inputs_encoded(self, event: events.InputsEncoded) -> None:
        if step := self.in_flight.get(event.number):
            step.workload.extras += of_encoder(size for sizes in event.tokens.values() for size in sizes)
            for id, sizes in event.tokens.items():
                if chunk := step.chunks.get(id):
                    chunk.extras += of_encoder(sizes)

    def restore_batch(self, batch: Sequence[str]) -> None:
        members = self.batch.restore(batch)
        if (last := self.in_flight.get(self.number)) and last.scheduled.size == len(batch):
            last.requests = members

    def find(self, number: int) -> Step | None:
        return self.in_flight.get(number) or self._completed.get(number, (None,))[0]

    def executed(self, event: events.StepExecuted) -> None:
        self._totals.rank_nanoseconds[event.rank] += event.end - event.start
        if step := self.find(event.number):
            start = event.start
            if step.collective and start <= step.collective[0]:  # the wait for other ranks is no part of its launch
                start = min(event.end, start + step.collective[1] - step.collective[0])
            if step.start is None or start < step.start:
                step.start = start
            if event.end > step.end:
                step.end = event.end
            step.returned[event.rank] = event.end - event.start
            if event.buckets and not step.buckets:  # every rank pads alike
                step.buckets = event.buckets
                step.workload.ran_in(event.buckets)
            if event.error is not None or step.is_plain:
                step.error, step.is_complete, self.last_progress = event.error, step.is_plain, event.end
                self.failed = (self.failed or step) if event.error else None
                self._completed.pop(event.number, None)
                self._end(self.in_flight.pop(event.number, step), event.end)
            elif len(step.returned) >= len(self.scheduler.ranks):
                self.last_progress = max(self.last_progress, event.end)
                if completed := self._completed.pop(event.number, None):
                    self._end(*completed)
        elif self.failed and self.failed.number == event.number:
            self.failed.returned[event.rank] = event.end - event.start

    def result_arrived(self, event: events.StepCompleted, time: int) -> tuple[Step, int, int, int] | None:
        """The step, its start and end, and when the scheduler picked its result up. `complete` must follow."""
        self.last_progress = time
        if (step := self.in_flight.pop(event.number, None)) is None:
            return None
        self.batch.tokens_accepted(step, event)
        arrival = step.end or time
        if event.arrived:
            arrival = self.clock.arrival(step, event.arrived, following := self.in_flight.get(event.number + 1))
            if following and following.collective and not self.clock.is_pipelined:
                # The rank that was waited for may have been waiting for this very step, as one does after its last.
                arrival = max(arrival, min(following.collective[1], event.arrived))
        start, end = step.times = self.clock.times(step, arrival)
        return step, start, end, event.arrived or arrival

    def complete(self, step: Step, time: int) -> None:
        step.is_complete, self.workers_are_heard = True, bool(step.returned)
        self.last_completed = step
        self.precedents.add(step)
        if self.failed and self.failed.number < step.number:  # workers run ahead of the scheduler
            self.failed = None
        if 0 < len(step.returned) < len(self.scheduler.ranks):
            self._completed[step.number] = step, time
        else:
            self._end(step, time)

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
            self._observer.step_ended(self.scheduler.engine, step, start, end)
