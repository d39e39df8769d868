"""Ranks on another host than their scheduler's, where the step's span is made with no word of their time."""

from otel_llm_inference import ids
from otel_llm_inference.journal import events
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.signals import descriptions, step_sampler
from otel_llm_inference.reporter.signals.step_sampler import Outliers, RateCap
from otel_llm_inference.schema import attr, span
from otel_llm_inference.state.engine import Engine


class Ranks:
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
