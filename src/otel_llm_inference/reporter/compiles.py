"""Compile spans and their metrics."""

from collections.abc import Mapping
from dataclasses import dataclass

from otel_llm_inference import facts
from otel_llm_inference.ids import SpanIds, new_trace
from otel_llm_inference.reporter.engine import Engine, whereabouts
from otel_llm_inference.reporter.metrics import Labels, Metrics
from otel_llm_inference.reporter.spans import UNFINISHED, Spans
from otel_llm_inference.reporter.startups import Startups
from otel_llm_inference.reporter.steps import Steps, id_list
from otel_llm_inference.schema import attr, metric, registry, span

_NO_ENGINE: Labels = ((attr.ENGINE_NAME, "torch"),)


@dataclass
class _Compile:
    began: facts.CompileBegan
    pid: int


class Compiles:
    def __init__(
        self,
        spans: Spans,
        metrics: Metrics,
        engines: Mapping[str, Engine],
        steps: Mapping[str, Steps],
        startups: Startups,
    ) -> None:
        self._spans = spans
        self._metrics = metrics
        self._engines = engines
        self._steps = steps
        self._startups = startups
        self._open: dict[int, _Compile] = {}

    def start_at_zero(self, engine: Engine) -> None:
        """A counter that is born at 1 shows no increase, and the first late compile would raise no alert."""
        for stage in "warmup", "serving":
            for kind in registry.ATTRIBUTES[attr.COMPILE_KIND].values:
                self._metrics.add(metric.COMPILES, engine.labelled((attr.STAGE, stage), (attr.COMPILE_KIND, kind)), 0)

    def began(self, fact: facts.CompileBegan, time: int, pid: int) -> None:
        under_open_span = fact.parent_id in self._open or self._startups.is_open(fact.parent_id)
        if fact.stage == "warmup" and self._startups.is_over(fact.trace_id) and not under_open_span:
            # A worker in its own process learns that the engine is ready only from its first step.
            fact = fact._replace(stage="serving", parent_id=None, trace_id=new_trace().trace_id)
        self._open[fact.span_id] = _Compile(fact, pid)

    def ended(self, fact: facts.CompileEnded, time: int, pid: int) -> None:
        compile = self._open.pop(fact.span_id, None)
        if compile is None or not fact.counted:
            return
        began, engine = compile.began, self._engines.get(compile.began.engine or "")
        ids, parent_id = SpanIds(began.trace_id, began.span_id), began.parent_id
        labels = (engine.labels if engine else _NO_ENGINE) + (
            (attr.STAGE, began.stage),
            (attr.COMPILE_KIND, began.kind),
        )
        attributes = {**dict(labels), **whereabouts(engine, compile.pid, began.rank)}
        attributes |= {**began.attributes, **fact.attributes}
        if engine is not None and began.step is not None:
            attributes[attr.STEP_NUMBER] = began.step
            steps = self._steps[engine.key]
            if step := steps.in_flight.get(began.step):
                step.compiles += 1
                attributes |= id_list(step.requests)
            if parent_id not in self._open and not (step and steps.sends_spans):
                parent_id = None
        self._spans.send(span.COMPILE, ids, parent_id, began.start, time, attributes, fact.error)
        self._metrics.add(metric.COMPILES, labels)
        self._metrics.record(metric.COMPILE_DURATION, labels, (time - began.start) / 1e9, ids)

    def process_ended(self, pid: int | None, time: int) -> None:
        for span_id, compile in reversed(list(self._open.items())):
            if pid in (None, compile.pid):
                failed = {attr.COMPILE_OUTCOME: "failed"}
                self.ended(facts.CompileEnded(span_id, True, failed, UNFINISHED), time, compile.pid)
