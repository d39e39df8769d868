"""Compile spans and their metrics."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from otel_llm_inference import text
from otel_llm_inference.ids import SpanIds, child_of
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.log import logger, printable
from otel_llm_inference.reporter.otel.metrics import Metrics, Reading
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.signals import descriptions
from otel_llm_inference.reporter.signals.steps import StepSignals
from otel_llm_inference.schema import attr, compile_cause, metric, registry, span
from otel_llm_inference.state.engine import Engine, Labels
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.preparation import Compile
from otel_llm_inference.state.steps.step import Step

MAX_FALLBACKS = 64
_NO_ENGINE: Labels = ((attr.ENGINE_NAME, "torch"),)
MAX_PREEMPTION_LINKS = 8


class CompileSignals:
    """The signals of a launch's compiles."""

    def __init__(self, launch: Launch, steps: Mapping[str, StepSignals], spans: Spans, metrics: Metrics) -> None:
        self._launch, self._steps, self._spans, self._metrics = launch, steps, spans, metrics
        self._fallbacks: set[Labels] = set()
        metrics.observe(self._readings)

    def start_at_zero(self, engine: Engine) -> None:
        """An alert must see the first late compile as a rise. Nothing watches warm-up's so, which saves series."""
        for kind in registry.ATTRIBUTES[attr.COMPILE_KIND].values:
            self._metrics.add(metric.COMPILES, engine.labelled((attr.STAGE, "serving"), (attr.COMPILE_KIND, kind)), 0)

    def announce(self, compile: Compile, time: int) -> None:
        began, (attributes, links) = compile.began, self._describe(compile, {})
        notice = child_of(compile.ids)
        self._spans.send(span.COMPILE_RUNNING, notice, began.span_id, began.start, time, attributes, None, links)
        if began.stage == "serving":
            what = [began.attributes.get(attr.FUNCTION), attributes.get(attr.COMPILE_SUMMARY)]
            details = printable("; ".join(map(str, filter(None, [began.kind, *what]))))
            logger.warning("a compile is still running after warm-up: %s", details)

    def ended(self, compile: Compile, event: events.CompileEnded, time: int) -> None:
        began, labels = compile.began, self._labels(compile)
        attributes, links = self._describe(compile, event.attributes)
        parent_id = self._parent_of(compile)
        self._spans.send(span.COMPILE, compile.ids, parent_id, began.start, time, attributes, event.error, links)
        self._send_parts(compile.ids, event.parts, time)
        self._metrics.add(metric.COMPILES, labels)
        self._metrics.record(metric.COMPILE_DURATION, labels, (time - began.start) / 1e9, compile.ids)
        if attributes.get(attr.COMPILE_OUTCOME) == "limit" and len(self._fallbacks) < MAX_FALLBACKS:
            function = text.name(str(attributes.get(attr.FUNCTION)))
            self._fallbacks.add((*self._engine_labels(compile), (attr.FUNCTION, function)))

    def forget(self, engine: Engine) -> None:
        self._fallbacks = {labels for labels in self._fallbacks if labels[:-1] != engine.labels}

    def _engine_labels(self, compile: Compile) -> Labels:
        engine = self._launch.engines.get(compile.engine or "")
        return engine.labels if engine else _NO_ENGINE

    def _labels(self, compile: Compile) -> Labels:
        return *self._engine_labels(compile), (attr.STAGE, compile.began.stage), (attr.COMPILE_KIND, compile.began.kind)

    def _parent_of(self, compile: Compile) -> int | None:
        """A compile in a step is that step's child, unless the step will have no span."""
        began, steps = compile.began, self._steps.get(compile.engine or "")
        has_step_span = compile.step is not None and steps is not None and steps.sends_spans
        if began.step is None or compile.is_nested or has_step_span:
            return began.parent_id
        return began.parent_id if self._launch.preparation.is_task(began.parent_id) else None

    def _describe(self, compile: Compile, learnt: events.Attributes) -> tuple[dict[str, AttributeValue], list[SpanIds]]:
        began, links = compile.began, list[SpanIds]()
        attributes = {**dict(self._labels(compile)), **descriptions.of_process(None, compile.pid, began.rank)}
        if began.step is not None:
            attributes[attr.STEP_NUMBER] = began.step
        if compile.step and (steps := self._steps.get(compile.engine or "")):
            story, links = _circumstances(steps, compile.step)
            attributes |= story
        attributes |= {**began.attributes, **learnt}
        if began.stage == "serving" and (summary := compile_cause.summary(attributes)):
            attributes[attr.COMPILE_SUMMARY] = summary
        return attributes, links

    def _send_parts(self, compile: SpanIds, parts: Sequence[tuple[str, int]], end: int) -> None:
        for (name, start), (_, stop) in pairwise([*parts, ("", end)]):
            self._spans.send(name, child_of(compile), compile.span_id, start, stop, {})

    def _readings(self) -> Iterator[Reading]:
        launch = self._launch
        for labels in self._fallbacks:
            yield metric.EAGER_FALLBACK, labels, 1
        ages = {each.labelled((attr.STAGE, "serving")): 0.0 for each in launch.engines.values()}
        for compile in launch.preparation.compiles():
            labels = self._labels(compile)[:-1]
            ages[labels] = max(ages.get(labels, 0), launch.freezes.elapsed(compile.began.start, launch.time) / 1e9)
        for labels, seconds in ages.items():
            yield metric.COMPILE_AGE, labels, seconds


def _circumstances(steps: StepSignals, step: Step) -> tuple[dict[str, AttributeValue], list[SpanIds]]:
    """Who waited for a compile in this step, and the preemptions that may have led to it."""
    if step.is_plain:
        return descriptions.of_batch(step), []
    scheduled, in_step = step.scheduled, set(step.requests)
    behind = sum(
        request.engine == steps.engine.key and request.end is None and id not in in_step
        for id, request in steps.engine.open_requests.by_id.items()
    )
    attributes = descriptions.of_batch(step) | {attr.REQUESTS_BEHIND: behind}
    preemptions = steps.preemptions.shortly_before(scheduled.number)
    if preemptions:
        attributes |= {
            attr.RECENT_PREEMPTIONS: len(preemptions),
            attr.STEPS_SINCE_PREEMPTION: scheduled.number - preemptions[-1].event.step,
            attr.SIZE_BEFORE_PREEMPTION: preemptions[0].batch_size_before,
        }
    linked = [each for each in preemptions if not each.was_dropped][-MAX_PREEMPTION_LINKS:]
    for each in linked:
        each.is_linked = True
    return attributes, [each.ids for each in linked]
