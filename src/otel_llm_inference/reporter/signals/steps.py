"""One engine's forward steps: all of them in metrics, the notable ones and a sample as spans."""

from collections import deque

from otel_llm_inference import ids
from otel_llm_inference.journal import events
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.signals import descriptions, step_sampler
from otel_llm_inference.reporter.signals.buckets import Coverage
from otel_llm_inference.reporter.signals.cost_model import CostModelSpans
from otel_llm_inference.reporter.signals.outputs import OutputSpans
from otel_llm_inference.reporter.signals.preemptions import Preemptions
from otel_llm_inference.reporter.signals.step_sampler import Outliers, RateCap, StepSampler
from otel_llm_inference.reporter.signals.warmup_gaps import WarmupGaps
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.steps.step import Step

STEPS_BEFORE_CRASH = 8


class StepSignals:
    """The signals of one engine's steps."""

    def __init__(self, engine: Engine, mode: str, spans: Spans, metrics: Metrics) -> None:
        self.engine = engine
        self.sends_spans = mode != "none"
        self.preemptions = Preemptions(engine, spans, metrics)
        self.coverage = Coverage(engine, metrics)
        self.gaps = WarmupGaps(engine, metrics)
        self.cost_model = CostModelSpans(engine, spans)
        self.outputs = OutputSpans(engine, spans)
        self._remote_ranks = RemoteRanks(engine, mode, spans, metrics)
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
        self.cost_model.step_ended(end)
        if step.error:
            self._metrics.add(metric.STEP_FAILURES, self.engine.labelled((attr.ERROR_TYPE, step.error[0])))
        if step.buckets:
            self.coverage.used(step.buckets)
        self.gaps.step_ended(step)
        if kept:
            self._send(step, start, end, kept)
        else:
            self._unsent.append((step, start, end))
        if has_preempted:
            self.preemptions.send_due(number, step_ids)

    def timed_on_device(self, event: events.StepTimedOnDevice) -> None:
        labels = self.engine.labelled((attr.RANK, event.rank))
        self._metrics.record(metric.STEP_DEVICE_TIME, labels, event.nanoseconds / 1e9)

    def executed(self, event: events.StepExecuted, pid: int) -> None:
        if self.engine.scheduler.pid is None:
            self._remote_ranks.executed(event, pid)

    def send_last_unsent(self) -> None:
        """After a crash, the steps that sampling has left out matter."""
        while self._unsent and self.sends_spans:
            self._send(*self._unsent.popleft(), "crash")

    def _send(self, step: Step, start: int, end: int, kept: str) -> None:
        attributes = self.engine.attributes | descriptions.of_batch(step) | descriptions.of_work(step)
        attributes[attr.STEP_KEPT] = kept
        if kept != "crash" and (pool := self.engine.cache.pools.get("device")):
            attributes[attr.ACTIVE_BLOCKS] = pool.active
        self._spans.send(span.STEP, ids.of_step(self.engine.key, step.number), None, start, end, attributes, step.error)


class RemoteRanks:
    """Ranks on another host than their scheduler's, where the step's span is made with no word of their time."""

    def __init__(self, engine: Engine, mode: str, spans: Spans, metrics: Metrics) -> None:
        self._engine = engine
        self._mode = mode
        self._spans = spans
        self._metrics = metrics
        self._outliers: dict[int, Outliers] = {}
        self._cap = RateCap(step_sampler.NOTABLE_A_SECOND)

    def executed(self, event: events.StepExecuted, pid: int) -> None:
        engine, duration = self._engine, event.end - event.start
        if self._mode == "none":
            return
        is_outlier = self._outliers.setdefault(event.rank, Outliers()).includes(event.tokens, duration)
        kept = "error" if event.error else "outlier" if is_outlier else "all" if self._mode == "all" else None
        if kept is None:
            return
        if self._mode != "all" and not self._cap.allows(event.end):
            self._metrics.dropped("rate_cap")
            return
        step = ids.of_step(engine.key, event.number)
        attributes = descriptions.of_process(engine, pid, event.rank)
        attributes[attr.STEP_NUMBER], attributes[attr.STEP_KEPT] = event.number, kept
        self._spans.send(
            span.STEP_RANK, ids.child_of(step), step.span_id, event.start, event.end, attributes, event.error
        )
