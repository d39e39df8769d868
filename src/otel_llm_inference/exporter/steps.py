"""One engine's forward steps: all of them in metrics, the telling ones as spans."""

import math
from collections import deque
from collections.abc import Sequence

from otel_llm_inference import ids
from otel_llm_inference.exporter.buckets import Coverage
from otel_llm_inference.exporter.engine import Engine
from otel_llm_inference.exporter.metrics import Metrics
from otel_llm_inference.exporter.preemptions import Preemptions
from otel_llm_inference.exporter.spans import UNFINISHED, Spans
from otel_llm_inference.exporter.step import Step
from otel_llm_inference.exporter.step_sampler import StepSampler
from otel_llm_inference.journal import events
from otel_llm_inference.schema import attr, metric, span

MOST_IN_FLIGHT = 64
RANKS_WAIT_NS = 1_000_000_000
STEPS_BEFORE_CRASH = 8


class Steps:
    def __init__(
        self, engine: Engine, mode: str, preemptions: Preemptions, coverage: Coverage, spans: Spans, metrics: Metrics
    ) -> None:
        self._engine = engine
        self._preemptions = preemptions
        self._coverage = coverage
        self.sends_spans = mode != "none"
        self._spans = spans
        self._metrics = metrics
        self.number = 0
        self.batch: dict[str, None] = {}
        self.in_flight: dict[int, Step] = {}
        self.last_progress = 0
        self.failed: Step | None = None  # unless a later step has gone well
        self.workers_are_heard = True  # of the last step that completed
        # Only one rank answers the scheduler, so a step can complete before the slowest has returned.
        self._completed: dict[int, tuple[Step, int]] = {}
        self._unsent: deque[tuple[Step, int, int]] = deque(maxlen=STEPS_BEFORE_CRASH)
        self._requests: tuple[str, ...] = ()
        self._sampler = StepSampler(mode, metrics)

    @property
    def last_failure(self) -> str | None:
        return self.failed.error[0] if self.failed and self.failed.error else None

    def scheduled(self, fact: events.StepScheduled, time: int) -> None:
        if fact.joined or fact.left:
            for request in fact.left:
                self.batch.pop(request, None)
            self.batch.update(dict.fromkeys(sorted(fact.joined)))
            self._requests = tuple(self.batch)
        self.number = fact.number
        # After a gap the members are not known until the scheduler restates them.
        self.in_flight[fact.number] = Step(fact, time, self._requests if len(self.batch) == fact.size else ())
        if len(self.in_flight) > MOST_IN_FLIGHT:
            self._finish(self.in_flight.pop(next(iter(self.in_flight))), None)
        if fact.size is not None:
            self._metrics.record(metric.STEP_REQUESTS, self._engine.labels, fact.size)
        for phase, tokens in ("prefill", fact.prefill_tokens), ("decode", fact.decode_tokens):
            if tokens is not None:
                self._metrics.add(metric.STEP_TOKENS, self._engine.labelled((attr.PHASE, phase)), tokens)

    def executed(self, fact: events.StepExecuted) -> None:
        if step := self.in_flight.get(fact.number) or self._completed.get(fact.number, (None,))[0]:
            step.start = fact.start if step.start is None else min(step.start, fact.start)
            step.end = max(step.end, fact.end)
            step.returned[fact.rank] = fact.end - fact.start
            if fact.buckets and not step.buckets:  # every rank pads alike
                step.buckets = fact.buckets
                self._coverage.used(fact.buckets)
            if fact.error is not None or step.is_plain:
                step.error, self.last_progress = fact.error, fact.end
                self.failed = (self.failed or step) if fact.error else None
                self._completed.pop(fact.number, None)
                self._finish(self.in_flight.pop(fact.number, step), fact.end)
            elif step.returned.keys() >= self._engine.ranks.keys():
                self.last_progress = max(self.last_progress, fact.end)
                if completed := self._completed.pop(fact.number, None):
                    self._finish(*completed)
        elif self.failed and self.failed.scheduled.number == fact.number:
            self.failed.returned[fact.rank] = fact.end - fact.start

    def completed(self, number: int, time: int) -> None:
        self.last_progress = time
        if step := self.in_flight.pop(number, None):
            self.workers_are_heard = bool(step.returned)
            if self.failed and self.failed.scheduled.number < number:  # workers run ahead of the scheduler
                self.failed = None
            if step.returned and self._engine.ranks.keys() - step.returned:
                self._completed[number] = step, time
            else:
                self._finish(step, time)

    def stop_waiting_for_ranks(self, time: float = math.inf) -> None:
        for number in [number for number, (_, since) in self._completed.items() if time - since > RANKS_WAIT_NS]:
            self._finish(*self._completed.pop(number))

    def forget_batch(self) -> None:
        self.batch, self._requests = {}, ()

    def crashed(self, fatal: Step | None, error: Sequence[str], time: int) -> None:
        """Send the last steps that sampling left out, and close the fatal one and any after it as errors."""
        self.stop_waiting_for_ranks()
        while self._unsent and self.sends_spans:
            self._send(*self._unsent.popleft(), "crash")
        for number, step in list(self.in_flight.items()):
            if fatal is not None and number >= fatal.scheduled.number:
                step.error, step.end = error, time
            step.incident = "crash"
            self._finish(self.in_flight.pop(number), time)

    def close(self, time: int) -> None:
        self.stop_waiting_for_ranks()
        for number, step in list(self.in_flight.items()):
            if step.start is None and step.compiles:
                step.error = UNFINISHED
            self._finish(self.in_flight.pop(number), time if step.error else None)
        self._preemptions.send_due(self.number + 1, None)

    def _finish(self, step: Step, completion: int | None) -> None:
        number = step.scheduled.number
        if step.start is not None:
            start, end = step.start, step.end
        elif completion is not None:  # no worker on this host: the scheduler's wait stands in
            start, end = step.time, completion
        else:
            return
        kept = self._sampler.reason_to_keep(step, start, end, self._preemptions.are_due(number))
        step_ids = ids.of_step(self._engine.key, number) if kept else None
        self._metrics.record(metric.STEP_DURATION, self._engine.labels, (end - start) / 1e9, step_ids)
        if kept:
            self._send(step, start, end, kept)
        else:
            self._unsent.append((step, start, end))
        self._preemptions.send_due(number, step_ids)

    def _send(self, step: Step, start: int, end: int, kept: str) -> None:
        attributes = self._engine.attributes | step.describe() | step.describe_work() | {attr.STEP_KEPT: kept}
        step_ids = ids.of_step(self._engine.key, step.scheduled.number)
        self._spans.send(span.STEP, step_ids, None, start, end, attributes, step.error)
