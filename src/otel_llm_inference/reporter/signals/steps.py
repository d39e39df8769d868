"""One engine's forward steps: all of them in metrics, the notable ones and a sample as spans."""

from collections import deque
from collections.abc import Sequence

from otel_llm_inference import ids
from otel_llm_inference.journal import events
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.signals import descriptions
from otel_llm_inference.reporter.signals.buckets import Coverage
from otel_llm_inference.reporter.signals.preemptions import Preemptions
from otel_llm_inference.reporter.signals.ranks import Ranks
from otel_llm_inference.reporter.signals.step_sampler import StepSampler
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.steps.step import Step

STEPS_BEFORE_CRASH = 8


class StepExport:
    def __init__(self, engine: Engine, mode: str, spans: Spans, metrics: Metrics) -> None:
        self.engine = engine
        self.sends_spans = mode != "none"
        self.preemptions = Preemptions(engine, spans, metrics)
        self.coverage = Coverage(engine, metrics)
        self.ranks = Ranks(engine, mode, spans, metrics)
        self._spans = spans
        self._metrics = metrics
        self._unsent: deque[tuple[Step, int, int]] = deque(maxlen=STEPS_BEFORE_CRASH)
        self._sampler = StepSampler(mode, metrics)

    def ended(self, step: Step, start: int, end: int) -> None:
        number = step.scheduled.number
        has_preempted = self.preemptions.are_due(number)
        kept = self._sampler.reason_to_keep(step, start, end, has_preempted)
        step_ids = ids.of_step(self.engine.key, number) if kept else None
        self._metrics.record(metric.STEP_DURATION, self.engine.labels, (end - start) / 1e9, step_ids)
        if step.error:
            self._metrics.add(metric.STEP_FAILURES, self.engine.labelled((attr.ERROR_TYPE, step.error[0])))
        if step.buckets:
            self.coverage.used(step.buckets)
        if kept:
            self._send(step, start, end, kept)
        else:
            self._unsent.append((step, start, end))
        if has_preempted:
            self.preemptions.send_due(number, step_ids)

    def timed_on_device(self, event: events.StepTimedOnDevice) -> None:
        labels = self.engine.labelled((attr.RANK, event.rank))
        self._metrics.record(metric.STEP_DEVICE_TIME, labels, event.nanoseconds / 1e9)

    def crashed(self, fatal: Step | None, error: Sequence[str], time: int) -> None:
        """Send the last steps that sampling left out, and then those that were in flight."""
        self.engine.steps.stop_waiting_for_ranks()
        while self._unsent and self.sends_spans:
            self._send(*self._unsent.popleft(), "crash")
        self.engine.steps.crashed(fatal, error, time)

    def _send(self, step: Step, start: int, end: int, kept: str) -> None:
        attributes = self.engine.attributes | descriptions.of_batch(step) | descriptions.of_work(step)
        attributes[attr.STEP_KEPT] = kept
        if kept != "crash" and (pool := self.engine.cache.pools.get("device")):
            attributes[attr.ACTIVE_BLOCKS] = pool.active
        self._spans.send(span.STEP, ids.of_step(self.engine.key, step.number), None, start, end, attributes, step.error)
