"""Compile spans and their metrics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from msgspec.structs import replace

from otel_llm_inference import text
from otel_llm_inference.ids import SpanIds, child_of, new_trace
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.log import logger, printable
from otel_llm_inference.reporter.otel.metrics import Metrics, Reading
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.signals import compile_story, descriptions
from otel_llm_inference.reporter.signals.startups import Startups
from otel_llm_inference.reporter.signals.steps import StepExport
from otel_llm_inference.schema import attr, compile_cause, metric, registry, span
from otel_llm_inference.state.engine import Engine, Labels
from otel_llm_inference.state.freezes import Freezes
from otel_llm_inference.state.steps.compile_wait import CompileWait
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.tracker import UNFINISHED

ANNOUNCE_AFTER_NS = 5_000_000_000
MAX_FALLBACKS = 64
_NO_ENGINE: Labels = ((attr.ENGINE_NAME, "torch"),)


@dataclass
class _Compile:
    began: events.CompileBegan
    pid: int
    steps: StepExport | None
    step: Step | None
    is_nested: bool
    is_announced: bool = False

    @property
    def ids(self) -> SpanIds:
        return SpanIds(self.began.trace_id, self.began.span_id)

    @property
    def engine_labels(self) -> Labels:
        return self.steps.engine.labels if self.steps else _NO_ENGINE

    @property
    def labels(self) -> Labels:
        return (*self.engine_labels, (attr.STAGE, self.began.stage), (attr.COMPILE_KIND, self.began.kind))

    def describe(self, learnt: events.Attributes) -> tuple[dict[str, AttributeValue], list[SpanIds]]:
        began, links = self.began, list[SpanIds]()
        attributes = {**dict(self.labels), **descriptions.of_process(None, self.pid, began.rank)}
        if began.step is not None:
            attributes[attr.STEP_NUMBER] = began.step
        if self.steps and self.step:
            story, links = compile_story.circumstances(self.steps, self.step)
            attributes |= story
        attributes |= {**began.attributes, **learnt}
        if began.stage == "serving" and (summary := compile_cause.summary(attributes)):
            attributes[attr.COMPILE_SUMMARY] = summary
        return attributes, links


class Compiles:
    def __init__(
        self, spans: Spans, metrics: Metrics, steps: Mapping[str, StepExport], startups: Startups, freezes: Freezes
    ) -> None:
        self._freezes = freezes
        self._spans = spans
        self._metrics = metrics
        self._steps = steps
        self._startups = startups
        self._open: dict[int, _Compile] = {}
        self._fallbacks: set[Labels] = set()
        self._now = 0
        metrics.observe(self._observe)

    def start_at_zero(self, engine: Engine) -> None:
        """A counter that is born at 1 shows no increase, and the first late compile would raise no alert."""
        for stage in "warmup", "serving":
            for kind in registry.ATTRIBUTES[attr.COMPILE_KIND].values:
                self._metrics.add(metric.COMPILES, engine.labelled((attr.STAGE, stage), (attr.COMPILE_KIND, kind)), 0)

    def at_work(self) -> set[tuple[str | None, int]]:
        return {(compile.began.engine, compile.pid) for compile in self._open.values()}

    def began(self, event: events.CompileBegan, time: int, pid: int) -> None:
        is_nested, under_task = event.parent_id in self._open, self._startups.is_open(event.parent_id)
        if is_nested:
            above = self._open[event.parent_id or 0].began
            event = replace(event, stage=above.stage, trace_id=above.trace_id)
        elif event.stage == "warmup" and self._startups.is_over(event.trace_id) and not (under_task or event.step):
            # A worker in its own process learns that the engine is ready only from its first step.
            event = replace(event, stage="serving", parent_id=None, trace_id=new_trace().trace_id)
        steps = self._steps.get(event.engine or "")
        step = steps.engine.steps.in_flight.get(event.step or 0) if steps else None
        compile = self._open[event.span_id] = _Compile(event, pid, steps, step, is_nested)
        if steps and step and not is_nested:
            if step.compile_wait is None:
                step.compile_wait = CompileWait(step.scheduled.number)
                for request in filter(None, map(steps.engine.requests.get, step.requests)):
                    request.compile_waits += (step.compile_wait,)
            step.compile_wait.compiles[compile.ids] = event.start, None

    def ended(self, event: events.CompileEnded, time: int, pid: int) -> None:
        compile = self._open.pop(event.span_id, None)
        if compile is None:
            return
        began, step, parent_id = compile.began, compile.step, compile.began.parent_id
        if step and step.compile_wait and not compile.is_nested:
            step.compile_wait.compiles[compile.ids] = began.start, time
            if not event.counted:
                del step.compile_wait.compiles[compile.ids]
        if not event.counted:
            return
        if step:
            step.compiles += 1
        has_step_span = step is not None and compile.steps is not None and compile.steps.sends_spans
        if began.step is not None and not compile.is_nested and not has_step_span:
            parent_id = parent_id if self._startups.is_open(parent_id) else None
        attributes, links = compile.describe(event.attributes)
        self._spans.send(span.COMPILE, compile.ids, parent_id, began.start, time, attributes, event.error, links)
        self._send_parts(compile.ids, event.parts, time)
        self._metrics.add(metric.COMPILES, compile.labels)
        self._metrics.record(metric.COMPILE_DURATION, compile.labels, (time - began.start) / 1e9, compile.ids)
        if attributes.get(attr.COMPILE_OUTCOME) == "limit" and len(self._fallbacks) < MAX_FALLBACKS:
            function = text.name(str(attributes.get(attr.FUNCTION)))
            self._fallbacks.add((*compile.engine_labels, (attr.FUNCTION, function)))

    def _send_parts(self, compile: SpanIds, parts: Sequence[tuple[str, int]], end: int) -> None:
        for (name, start), (_, stop) in pairwise([*parts, ("", end)]):
            self._spans.send(name, child_of(compile), compile.span_id, start, stop, {})

    def tick(self, time: int) -> None:
        self._now = time
        for compile in self._open.values():
            began = compile.began
            if (
                compile.is_announced
                or compile.is_nested
                or self._freezes.elapsed(began.start, time) < ANNOUNCE_AFTER_NS
            ):
                continue
            compile.is_announced = True
            attributes, links = compile.describe({})
            notice = child_of(compile.ids)
            self._spans.send(span.COMPILE_RUNNING, notice, began.span_id, began.start, time, attributes, None, links)
            if began.stage == "serving":
                what = [began.attributes.get(attr.FUNCTION), attributes.get(attr.COMPILE_SUMMARY)]
                details = printable("; ".join(map(str, filter(None, [began.kind, *what]))))
                logger.warning("a compile is still running after warm-up: %s", details)

    def process_ended(self, pid: int | None, time: int) -> None:
        for span_id, compile in reversed(list(self._open.items())):
            if pid in (None, compile.pid):
                failed = {attr.COMPILE_OUTCOME: "failed"}
                self.ended(events.CompileEnded(span_id, True, failed, UNFINISHED), time, compile.pid)

    def forget(self, engine: Engine) -> None:
        self._fallbacks = {labels for labels in self._fallbacks if labels[:-1] != engine.labels}

    def _observe(self) -> Iterator[Reading]:
        for labels in self._fallbacks:
            yield metric.EAGER_FALLBACK, labels, 1
        ages = {each.engine.labelled((attr.STAGE, "serving")): 0.0 for each in self._steps.values()}
        for compile in self._open.values():
            labels = compile.labels[:-1]
            ages[labels] = max(ages.get(labels, 0), self._freezes.elapsed(compile.began.start, self._now) / 1e9)
        for labels, seconds in ages.items():
            yield metric.COMPILE_AGE, labels, seconds
