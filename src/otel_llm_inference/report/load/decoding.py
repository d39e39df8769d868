"""Reads our own spans and metric points out of exports, and into a `Recorded`. Other scopes are passed over."""

from collections.abc import Container, Iterator
from operator import attrgetter, le

from otel_llm_inference.report.load import numbers, otlp
from otel_llm_inference.report.load.numbers import HUGE
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import PHASES
from otel_llm_inference.report.model.telemetry import Attributes, Point, Span
from otel_llm_inference.schema import attr, metric, registry

_NONE = Attributes()
_DELTA = (1, "1", "AGGREGATION_TEMPORALITY_DELTA")
_int_value, _double_value = attrgetter("int_value"), attrgetter("double_value")
_ids = attrgetter("trace_id", "span_id")
_MAX_CLOCK_STEP_SECONDS = 4e9


class Decoder:
    """Fills a `Recorded`, with times as if no wall clock had stepped, and without numbers that we cannot have sent."""

    def __init__(self, recorded: Recorded) -> None:
        self.recorded = recorded
        self._steps: dict[tuple[int, int], int] = {}  # by launch and the time of an export

    def add(self, export: otlp.Export) -> None:
        for found in self._spans(export, self.recorded.span_names, PHASES):
            self.recorded.add_span(found)
        for identity in _identities(export):
            self.recorded.counted_spans.add(identity)
        for point in self._points(export, self.recorded.totals):
            self.recorded.add_point(point)

    def _spans(self, export: otlp.Export, names: Container[str], timed_only: Container[str]) -> Iterator[Span]:
        for launch, scoped in _our_scopes(export.resource_spans):
            usual_shift = None  # of the spans that tell of no step
            for span in scoped.spans:
                if span.name not in names:
                    continue
                start, end = span.start_time_unix_nano, span.end_time_unix_nano
                if not start or not end:
                    raise otlp.Malformed(f"a {span.name} span has no startTimeUnixNano or no endTimeUnixNano")
                if span.name in timed_only:
                    attributes, step = _NONE, None
                    for each in span.attributes:
                        if each.key == attr.CLOCK_STEP:
                            step = _value(each.value)
                else:
                    attributes = self.sound(attributes_of(span.attributes))
                    step = attributes.get(attr.CLOCK_STEP)
                if end < start:
                    self.recorded.impossible_numbers += 1
                    end = start
                if step is not None or usual_shift is None:
                    shift = self.shift(launch, self._step(step))
                    usual_shift = self.shift(launch, 0)
                else:
                    shift = usual_shift
                yield Span(
                    span.name,
                    launch,
                    span.trace_id,
                    span.span_id,
                    span.parent_span_id,
                    start - shift,
                    end - shift,
                    attributes,
                    span.status.message,
                    span.dropped_attributes_count > 0,
                )

    def _points(self, export: otlp.Export, names: Container[str]) -> Iterator[Point]:
        for launch, scoped in _our_scopes(export.resource_metrics):
            for each in sorted(scoped.metrics, key=lambda each: each.name != metric.CLOCK_STEP.name):
                data = each.sum or each.gauge or each.histogram or each.exponential_histogram
                if data is not None and each.name == metric.CLOCK_STEP.name:
                    for point in data.data_points:
                        self._steps[launch, point.time_unix_nano] = self._step(point.as_int or point.as_double)
                elif data is not None and each.name in names:
                    is_delta = data.aggregation_temporality in _DELTA
                    for it in data.data_points:
                        step = self._steps.get((launch, it.time_unix_nano), 0)
                        if found := self.point(each.name, launch, it, is_delta, attributes_of(it.attributes), step):
                            yield found

    def point(
        self, name: str, launch: int, point: otlp.Point, is_delta: bool, labels: Attributes, step: int
    ) -> Point | None:
        value, bounds, counts = point.as_int or point.as_double or point.sum, point.explicit_bounds, point.bucket_counts
        if not 0 <= value < HUGE:
            self.recorded.impossible_numbers += 1
            return None
        if (bounds or counts) and not (
            len(bounds) + 1 == len(counts)
            and sum(counts) == point.count
            and all(map(le, (0, *bounds), (*bounds, HUGE)))
        ):
            self.recorded.impossible_numbers += 1
            bounds, counts = (), ()
        shift = self.shift(launch, step)
        start = point.start_time_unix_nano
        if is_delta and start:
            start -= shift
        elif shift and registry.METRICS[name].kind == "up-down counter":
            start = 0  # a cumulative series keeps its first start, which may be on either side of the step
        times = start, point.time_unix_nano - shift
        attributes, (lowest, highest) = self.sound(labels), _extremes(point, bounds, counts)
        return Point(name, launch, attributes, *times, is_delta, value, point.count, highest, lowest, bounds, counts)

    def _step(self, seconds: object) -> int:
        if seconds is None:
            return 0
        if isinstance(seconds, int | float) and abs(seconds) < _MAX_CLOCK_STEP_SECONDS:
            return round(seconds * 1000) * 1_000_000
        self.recorded.impossible_numbers += 1
        return 0

    def shift(self, launch: int, step: int) -> int:
        return step - self.recorded.first_clock_steps.setdefault(launch, step)

    def sound(self, attributes: Attributes) -> Attributes:
        for key in numbers.impossible(attributes):
            del attributes[key]
            self.recorded.impossible_numbers += 1
        return attributes


def _extremes(point: otlp.Point, bounds: tuple[float, ...], counts: tuple[int, ...]) -> tuple[float, float]:
    if point.min is not None and point.max is not None and 0 <= point.min <= point.max < HUGE:
        return point.min, point.max
    if not (used := [at for at, count in enumerate(counts) if count]):
        return 0, point.max if point.max is not None and 0 < point.max < HUGE else 0
    edges = 0, *bounds, max((point.sum, *bounds[-1:]))  # no sample is larger than the sum
    return edges[used[0]], edges[used[-1] + 1]


def _identities(export: otlp.Export) -> Iterator[int]:
    """Of all our spans whose reporter counts them and marks its end."""
    for _, scoped in _our_scopes(export.resource_spans):
        if attributes_of(scoped.scope.attributes).get(registry.MARKS_END_KEY):
            yield from map(hash, map(_ids, scoped.spans))


def _our_scopes(resources: tuple[otlp.OfResource, ...]) -> Iterator[tuple[int, otlp.OfScope]]:
    for of_resource in resources:
        for scoped in (*of_resource.scope_spans, *of_resource.scope_metrics):
            if scoped.scope.name != registry.SCOPE:
                continue
            if (
                version := attributes_of(scoped.scope.attributes).integer(registry.VERSION_KEY) or 0
            ) > registry.VERSION:
                raise otlp.TooNew(
                    f"this was recorded with schema version {version}, and this release reads up to "
                    f"{registry.VERSION}. Upgrade otel-llm-inference"
                )
            yield hash(frozenset(attributes_of(of_resource.resource.attributes).items())), scoped


def attributes_of(pairs: tuple[otlp.Pair, ...]) -> Attributes:
    """The usual values are taken without a call."""
    found = Attributes()
    for pair in pairs:
        it = pair.value
        found[pair.key] = (
            it.string_value
            or it.int_value
            or (number if (number := it.double_value) and 0.0 < number < HUGE else _value(it))
        )
    return found


def _value(value: otlp.Value) -> object:
    if value.int_value is not None:
        return value.int_value
    if value.double_value is not None:
        return value.double_value if abs(value.double_value) < HUGE else None
    if value.array_value is not None:
        values = value.array_value.values
        if values and values[0].int_value is not None and None not in (whole := tuple(map(_int_value, values))):
            return whole
        if None not in (fractions := tuple(map(_double_value, values))) and sum(map(abs, fractions)) < HUGE:
            return fractions
        return tuple([each.string_value or _value(each) for each in values])
    return value.bool_value if value.string_value is None else value.string_value
