"""Our own spans and metric points, read out of an OTLP/JSON export. Other scopes' are passed over."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from otel_llm_inference.schema import attr, registry

_DELTA = (1, "AGGREGATION_TEMPORALITY_DELTA")
_EXPORT_FIELDS = frozenset({"resourceSpans", "resourceMetrics", "resourceLogs", "resourceProfiles"})
_Json = Mapping[str, Any]


class Malformed(Exception):
    """The message continues "file, line N: "."""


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


class EngineKey(NamedTuple):
    launch: int  # stands for the resource
    number: int | None


@dataclass(frozen=True, slots=True)
class Span:
    name: str
    launch: int
    trace_id: str
    span_id: str
    parent_id: str
    start: int
    end: int
    attributes: Attributes
    message: str = ""

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9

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

    @property
    def engine(self) -> EngineKey:
        return EngineKey(self.launch, self.attributes.integer(attr.ENGINE_INDEX))


def check_is_export(document: object) -> _Json:
    if not isinstance(document, dict):
        raise Malformed("this is JSON, but not an object, so not an OTLP export")
    if document and _EXPORT_FIELDS.isdisjoint(document):
        found = ", ".join(key[:30] for key in list(document)[:3])
        raise Malformed(
            f"this is JSON, but not an OTLP export: it has {found}, and no resourceSpans or resourceMetrics"
        )
    return document


def spans(export: _Json, names: Container[str]) -> Iterator[Span]:
    for launch, scoped in _our_scopes(export, "Spans"):
        for span in _objects(scoped, "spans"):
            if (name := _text(span, "name")) in names:
                start, end = _whole(span, "startTimeUnixNano"), _whole(span, "endTimeUnixNano")
                if not start or not end:
                    raise Malformed(f"a {name} span has no startTimeUnixNano or no endTimeUnixNano")
                ids = _text(span, "traceId"), _text(span, "spanId"), _text(span, "parentSpanId")
                message = _text(_object(span, "status"), "message")
                yield Span(name, launch, *ids, start, max(start, end), _attributes(span), message)


def points(export: _Json, names: Container[str]) -> Iterator[Point]:
    for launch, scoped in _our_scopes(export, "Metrics"):
        for metric in _objects(scoped, "metrics"):
            if (name := _text(metric, "name")) not in names:
                continue
            kinds = ("sum", "gauge", "histogram", "exponentialHistogram")
            data = _object(metric, next((kind for kind in kinds if kind in metric), "sum"))
            is_delta = data.get("aggregationTemporality") in _DELTA
            for point in _objects(data, "dataPoints"):
                value = _real(point.get("asInt") or point.get("asDouble") or point.get("sum") or 0)
                start, time = _whole(point, "startTimeUnixNano"), _whole(point, "timeUnixNano")
                if value is not None:
                    yield Point(name, launch, _attributes(point), start, time, is_delta, value, _whole(point, "count"))


def _our_scopes(export: _Json, kind: str) -> Iterator[tuple[int, _Json]]:
    for of_resource in _objects(export, f"resource{kind}"):
        for scoped in _objects(of_resource, f"scope{kind}"):
            scope = _object(scoped, "scope")
            if scope.get("name") != registry.SCOPE:
                continue
            if (version := _attributes(scope).integer(registry.VERSION_KEY) or 0) > registry.VERSION:
                raise Malformed(
                    f"this was recorded with schema version {version}, and this release reads up to "
                    f"{registry.VERSION}. Upgrade otel-llm-inference"
                )
            yield hash(frozenset(_attributes(_object(of_resource, "resource")).items())), scoped


def _objects(owner: _Json, field: str) -> list[_Json]:
    value = owner.get(field)
    if value is None:
        return []
    if type(value) is not list or not {dict}.issuperset(map(type, value)):
        raise Malformed(f"{field} is not a list of objects")
    return value


def _object(owner: _Json, field: str) -> _Json:
    value = owner.get(field) or {}
    if type(value) is not dict:
        raise Malformed(f"{field} is not an object")
    return value


def _text(owner: _Json, field: str) -> str:
    value = owner.get(field) or ""
    if type(value) is not str:
        raise Malformed(f"{field} is not a string")
    return value


def _whole(owner: _Json, field: str) -> int:
    try:
        if 0 <= (value := int(owner.get(field) or 0)) < 1 << 63:
            return value
    except (TypeError, ValueError, OverflowError):
        pass
    raise Malformed(f"{field} is {owner[field]!r:.40}, which is not a whole number from 0 to 2**63")


def _real(value: Any) -> float | None:
    """OTLP allows NaN and infinities. No figure of ours is one, and JSON could not carry it on."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise Malformed(f"{value!r:.40} is given where a number should be") from None
    return number if math.isfinite(number) and abs(number) < 1 << 63 else None


def _attributes(owner: _Json) -> Attributes:
    found = Attributes()
    for pair in _objects(owner, "attributes"):
        try:
            found[pair["key"]] = _value(pair.get("value") or {})
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError):
            raise Malformed(f"the attribute {pair!r:.120} is not a key with a typed value") from None
    return found


def _value(any_value: _Json) -> object:
    if "intValue" in any_value:
        if abs(number := int(any_value["intValue"])) >= 1 << 63:
            raise OverflowError
        return number
    if "doubleValue" in any_value:
        return _real(any_value["doubleValue"])
    if "arrayValue" in any_value:
        return tuple(map(_value, any_value["arrayValue"].get("values") or ()))
    value = any_value.get("stringValue", any_value.get("boolValue"))
    if isinstance(value, list | dict):
        raise TypeError
    return value
