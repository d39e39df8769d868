"""Our own spans and metric points, read out of an export. Other scopes' are passed over."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct

from otel_llm_inference.report import otlp
from otel_llm_inference.schema import attr, registry

_DELTA = (1, "1", "AGGREGATION_TEMPORALITY_DELTA")
_int_value = attrgetter("int_value")
# OTLP allows NaN and infinities. No figure of ours is one, and JSON could not carry it on.
_HUGE = float(1 << 63)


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
    highest: float  # of those, or 0
    lowest: float
    bounds: tuple[float, ...]
    counts: tuple[int, ...]

    @property
    def engine(self) -> EngineKey:
        return EngineKey(self.launch, self.attributes.integer(attr.ENGINE_INDEX))


def spans(export: otlp.Export, names: Container[str], timed_only: Container[str]) -> Iterator[Span]:
    for launch, scoped in _our_scopes(export.resource_spans):
        for span in scoped.spans:
            if span.name in names:
                start, end = span.start_time_unix_nano, span.end_time_unix_nano
                if not start or not end:
                    raise otlp.Malformed(f"a {span.name} span has no startTimeUnixNano or no endTimeUnixNano")
                ids = span.trace_id, span.span_id, span.parent_span_id
                attributes = _NONE if span.name in timed_only else _attributes(span.attributes)
                is_cut = span.dropped_attributes_count > 0
                yield Span(span.name, launch, *ids, start, max(start, end), attributes, span.status.message, is_cut)


def identities(export: otlp.Export) -> Iterator[int]:
    """Of all our spans whose reporter counts them and marks its end."""
    for _, scoped in _our_scopes(export.resource_spans):
        if _attributes(scoped.scope.attributes).get(registry.MARKS_END_KEY):
            yield from (hash((span.trace_id, span.span_id)) for span in scoped.spans)


def points(export: otlp.Export, names: Container[str]) -> Iterator[Point]:
    for launch, scoped in _our_scopes(export.resource_metrics):
        for metric in scoped.metrics:
            data = metric.sum or metric.gauge or metric.histogram or metric.exponential_histogram
            if metric.name not in names or data is None:
                continue
            is_delta = data.aggregation_temporality in _DELTA
            for point in data.data_points:
                if abs(value := point.as_int or point.as_double or point.sum) < _HUGE:
                    highest = point.max if 0 < point.max < _HUGE else 0
                    buckets = point.explicit_bounds, point.bucket_counts
                    is_sound = len(buckets[0]) + 1 == len(buckets[1]) and all(0 <= each < _HUGE for each in buckets[0])
                    times = point.start_time_unix_nano, point.time_unix_nano
                    yield Point(
                        metric.name,
                        launch,
                        _attributes(point.attributes),
                        *times,
                        is_delta,
                        value,
                        point.count,
                        highest,
                        point.min if 0 < point.min < _HUGE else 0,
                        *(buckets if is_sound else ((), ())),
                    )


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
