"""Our own spans and metric points, read out of an export. Other scopes' are passed over."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from operator import attrgetter, le
from typing import Any, NamedTuple

from msgspec import Struct

from otel_llm_inference.report import otlp
from otel_llm_inference.schema import attr, metric, registry

_DELTA = (1, "1", "AGGREGATION_TEMPORALITY_DELTA")
_int_value = attrgetter("int_value")
# OTLP allows NaN and infinities. No figure of ours is one, and JSON could not carry it on.
_HUGE = float(1 << 63)
_MAX_CLOCK_STEP_SECONDS = 4e9
_NUMBER_TYPES: dict[str, set[type]] = {"int": {int}, "double": {int, float}}
# An engine may use -1 for "none" in these. Every other number is a count or a length of time.
_SIGNED = {
    *(attr.CLOCK_STEP, attr.ENGINE_INDEX, attr.DATA_PARALLEL_RANK, attr.RANK, attr.LINE, attr.MAX_TOKENS),
    *(attr.STEP_NUMBER, attr.FIRST_STEP, attr.LAST_STEP, attr.TIMELINE_SECONDS),
}
_TYPES = {name: _NUMBER_TYPES.get(each.type.removesuffix("[]")) for name, each in registry.ATTRIBUTES.items()}
_ARRAYS = {name: types for name, types in _TYPES.items() if types and registry.ATTRIBUTES[name].type.endswith("[]")}
_NUMBERS = {name: types for name, types in _TYPES.items() if types and name not in _ARRAYS}


class Attributes(dict[str, Any]):
    """A value of the wrong type reads as absent."""

    def text(self, key: str) -> str | None:
        value = self.get(key)
        return value if type(value) is str else None

    def integer(self, key: str) -> int | None:
        value = self.get(key)
        return value if type(value) is int else None

    def number(self, key: str) -> float | None:
        value = self.get(key)
        return value if type(value) in (int, float) else None

    def texts(self, key: str) -> tuple[str, ...]:
        return self._all(key, {str})

    def integers(self, key: str) -> tuple[int, ...]:
        return self._all(key, {int})

    def numbers(self, key: str) -> tuple[float, ...]:
        return self._all(key, {int, float})

    def _all(self, key: str, types: set[type]) -> tuple[Any, ...]:
        values = self.get(key)
        return values if type(values) is tuple and types.issuperset(map(type, values)) else ()


_NONE = Attributes()


class EngineKey(NamedTuple):
    launch: int  # stands for the resource
    number: int | None


class Span(Struct, gc=False):
    name: str
    launch: int
    trace_id: str
    span_id: str
    parent_id: str
    start: int
    end: int
    attributes: Attributes
    message: str = ""
    is_cut: bool = False

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9

    @property
    def requests_named(self) -> int:
        """Counting those whose ids did not fit."""
        return len(self.attributes.texts(attr.REQUEST_IDS)) + (self.attributes.integer(attr.REQUEST_IDS_OMITTED) or 0)

    @property
    def engine(self) -> EngineKey:
        return EngineKey(self.launch, self.attributes.integer(attr.ENGINE_INDEX))


@dataclass(frozen=True, slots=True)
class Point:
    metric: str
    launch: int
    attributes: Attributes
    start: int
    time: int
    is_delta: bool
    value: float  # a histogram's sum
    count: int  # a histogram's samples
    highest: float  # of those. Where a point does not say, this and the lowest are what its buckets allow
    lowest: float
    bounds: tuple[float, ...]
    counts: tuple[int, ...]

    @property
    def engine(self) -> EngineKey:
        return EngineKey(self.launch, self.attributes.integer(attr.ENGINE_INDEX))


class Reader:
    """Gives times as if no wall clock had stepped, and leaves out the numbers that we cannot have sent."""

    def __init__(self) -> None:
        self.unsound = 0  # numbers that were left out
        self._first_steps: dict[int, int] = {}  # by launch. Its times keep to the clock with which it is first seen
        self._steps: dict[tuple[int, int], int] = {}  # by launch and the time of an export

    def spans(self, export: otlp.Export, names: Container[str], timed_only: Container[str]) -> Iterator[Span]:
        for launch, scoped in _our_scopes(export.resource_spans):
            for span in scoped.spans:
                if span.name not in names:
                    continue
                start, end = span.start_time_unix_nano, span.end_time_unix_nano
                if not start or not end:
                    raise otlp.Malformed(f"a {span.name} span has no startTimeUnixNano or no endTimeUnixNano")
                if span.name in timed_only:
                    attributes = _NONE
                    step = next((_value(each.value) for each in span.attributes if each.key == attr.CLOCK_STEP), None)
                else:
                    attributes = self._sound(_attributes(span.attributes))
                    step = attributes.get(attr.CLOCK_STEP)
                self.unsound += end < start
                shift = self._shift(launch, self._step(step))
                ids, times = (
                    (span.trace_id, span.span_id, span.parent_span_id),
                    (start - shift, max(start, end) - shift),
                )
                yield Span(
                    span.name, launch, *ids, *times, attributes, span.status.message, span.dropped_attributes_count > 0
                )

    def points(self, export: otlp.Export, names: Container[str]) -> Iterator[Point]:
        for launch, scoped in _our_scopes(export.resource_metrics):
            for each in sorted(scoped.metrics, key=lambda each: each.name != metric.CLOCK_STEP.name):
                data = each.sum or each.gauge or each.histogram or each.exponential_histogram
                if data is not None and each.name == metric.CLOCK_STEP.name:
                    for point in data.data_points:
                        self._steps[launch, point.time_unix_nano] = self._step(point.as_int or point.as_double)
                elif data is not None and each.name in names:
                    is_delta = data.aggregation_temporality in _DELTA
                    yield from filter(None, (self._point(each.name, launch, it, is_delta) for it in data.data_points))

    def moment(self, gauge: Point) -> int:
        """The time that a gauge holds in seconds, on the clock of its launch's spans."""
        return round(gauge.value * 1e9) + self._first_steps[gauge.launch]

    def _point(self, name: str, launch: int, point: otlp.Point, is_delta: bool) -> Point | None:
        value, bounds, counts = point.as_int or point.as_double or point.sum, point.explicit_bounds, point.bucket_counts
        if not 0 <= value < _HUGE:
            self.unsound += 1
            return None
        if (bounds or counts) and not (
            len(bounds) + 1 == len(counts)
            and sum(counts) == point.count
            and all(map(le, (0, *bounds), (*bounds, _HUGE)))
        ):
            self.unsound += 1
            bounds, counts = (), ()
        shift = self._shift(launch, self._steps.get((launch, point.time_unix_nano), 0))
        start = point.start_time_unix_nano
        if is_delta and start:
            start -= shift
        elif shift and registry.METRICS[name].kind == "up-down counter":
            start = 0  # a cumulative series keeps its first start, which may be on either side of the step
        times = start, point.time_unix_nano - shift
        attributes, (lowest, highest) = self._sound(_attributes(point.attributes)), _extremes(point, bounds, counts)
        return Point(name, launch, attributes, *times, is_delta, value, point.count, highest, lowest, bounds, counts)

    def _step(self, seconds: object) -> int:
        if seconds is None:
            return 0
        if isinstance(seconds, int | float) and abs(seconds) < _MAX_CLOCK_STEP_SECONDS:
            return round(seconds * 1000) * 1_000_000
        self.unsound += 1
        return 0

    def _shift(self, launch: int, step: int) -> int:
        return step - self._first_steps.setdefault(launch, step)

    def _sound(self, attributes: Attributes) -> Attributes:
        bad = [
            key
            for key in attributes.keys() & _NUMBERS.keys()
            if type(value := attributes[key]) not in _NUMBERS[key] or (value < 0 and key not in _SIGNED)
        ]
        for key in attributes.keys() & _ARRAYS.keys():
            values = attributes[key]
            is_typed = type(values) is tuple and _ARRAYS[key].issuperset(map(type, values))
            if not is_typed or (min(values, default=0) < 0 and key not in _SIGNED):
                bad.append(key)
        for key in bad:
            del attributes[key]
        self.unsound += len(bad)
        return attributes


def _extremes(point: otlp.Point, bounds: tuple[float, ...], counts: tuple[int, ...]) -> tuple[float, float]:
    if point.min is not None and point.max is not None and 0 <= point.min <= point.max < _HUGE:
        return point.min, point.max
    if not (used := [at for at, count in enumerate(counts) if count]):
        return 0, point.max if point.max is not None and 0 < point.max < _HUGE else 0
    edges = 0, *bounds, max((point.sum, *bounds[-1:]))  # no sample is larger than the sum
    return edges[used[0]], edges[used[-1] + 1]


def identities(export: otlp.Export) -> Iterator[int]:
    """Of all our spans whose reporter counts them and marks its end."""
    for _, scoped in _our_scopes(export.resource_spans):
        if _attributes(scoped.scope.attributes).get(registry.MARKS_END_KEY):
            yield from (hash((span.trace_id, span.span_id)) for span in scoped.spans)


def _our_scopes(resources: tuple[otlp.OfResource, ...]) -> Iterator[tuple[int, otlp.OfScope]]:
    for of_resource in resources:
        for scoped in (*of_resource.scope_spans, *of_resource.scope_metrics):
            if scoped.scope.name != registry.SCOPE:
                continue
            if (version := _attributes(scoped.scope.attributes).integer(registry.VERSION_KEY) or 0) > registry.VERSION:
                raise otlp.TooNew(
                    f"this was recorded with schema version {version}, and this release reads up to "
                    f"{registry.VERSION}. Upgrade otel-llm-inference"
                )
            yield hash(frozenset(_attributes(of_resource.resource.attributes).items())), scoped


def _attributes(pairs: tuple[otlp.Pair, ...]) -> Attributes:
    return Attributes({pair.key: (it := pair.value).string_value or it.int_value or _value(it) for pair in pairs})


def _value(value: otlp.Value) -> object:
    if value.int_value is not None:
        return value.int_value
    if value.double_value is not None:
        return value.double_value if abs(value.double_value) < _HUGE else None
    if value.array_value is not None:
        values = value.array_value.values
        if values and values[0].int_value is not None and None not in (whole := tuple(map(_int_value, values))):
            return whole
        return tuple([each.string_value or _value(each) for each in values])
    return value.bool_value if value.string_value is None else value.string_value
