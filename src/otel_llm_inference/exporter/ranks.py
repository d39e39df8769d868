"""Each rank's part in an engine's steps."""

from otel_llm_inference import ids
from otel_llm_inference.exporter import step_sampler
from otel_llm_inference.exporter.engine import Engine, whereabouts
from otel_llm_inference.exporter.metrics import Metrics
from otel_llm_inference.exporter.spans import Spans
from otel_llm_inference.exporter.step_sampler import Outliers, RateCap
from otel_llm_inference.journal import events
from otel_llm_inference.schema import attr, metric, span


class Ranks:
    def __init__(self, engine: Engine, mode: str, spans: Spans, metrics: Metrics) -> None:
        self._engine = engine
        self._mode = mode
        self._spans = spans
        self._metrics = metrics
        self._outliers: dict[int, Outliers] = {}
        self._cap = RateCap(step_sampler.TELLING_A_SECOND)

    def executed(self, fact: events.StepExecuted, pid: int) -> None:
        engine, duration = self._engine, fact.end - fact.start
        self._metrics.add(metric.STEP_RANK_TIME, engine.labelled((attr.RANK, fact.rank)), duration / 1e9)
        if engine.scheduler_pid is not None or self._mode == "none":
            return
        # The step's span is made on the scheduler's host, which knows nothing of this rank's time.
        is_outlier = self._outliers.setdefault(fact.rank, Outliers()).includes(fact.tokens, duration)
        kept = "error" if fact.error else "outlier" if is_outlier else "all" if self._mode == "all" else None
        if kept is None:
            return
        if self._mode != "all" and not self._cap.allows(fact.end):
            self._metrics.dropped("rate_cap")
            return
        step = ids.of_step(engine.key, fact.number)
        attributes = whereabouts(engine, pid, fact.rank)
        attributes[attr.STEP_NUMBER], attributes[attr.STEP_KEPT] = fact.number, kept
        self._spans.send(span.STEP_RANK, ids.child_of(step), step.span_id, fact.start, fact.end, attributes, fact.error)
