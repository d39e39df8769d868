"""Our own spans and metric points, read out of an OTLP/JSON export. Other scopes' are passed over."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from otel_llm_inference.local.otlp_json import Export
from otel_llm_inference.schema import registry

_DELTA = 1
_Json = Mapping[str, Any]


class Attributes(dict[str, Any]):
    """A value of the wrong type reads as absent."""

    def text(self, key: str) -> str | None:
        value = self.get(key)
        return value if isinstance(value, str) else None

    def integer(self, key: str) -> int | None:
        value = self.get(key)
        return value if isinstance(value, int) else None

    def texts(self, key: str) -> tuple[str, ...]:
        value = self.get(key)
        return tuple(each for each in value if isinstance(each, str)) if isinstance(value, tuple) else ()


@dataclass(frozen=True)
class Span:
    name: str
    trace_id: str
    start: int
    end: int
    attributes: Attributes

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9


@dataclass(frozen=True)
class Point:
    metric: str
    resource: Attributes
    attributes: Attributes
    start: int
    time: int
    is_delta: bool
    value: float  # a histogram's sum
    count: int  # a histogram's samples


def spans(export: Export) -> Iterator[Span]:
    for _, scoped in _our_scopes(export, "Spans"):
        for span in scoped.get("spans", ()):
            start, end = int(span.get("startTimeUnixNano", 0)), int(span.get("endTimeUnixNano", 0))
            yield Span(span.get("name", ""), span.get("traceId", ""), start, end, _attributes(span))


def points(export: Export) -> Iterator[Point]:
    for resource, scoped in _our_scopes(export, "Metrics"):
        for metric in scoped.get("metrics", ()):
            data = metric.get("sum") or metric.get("gauge") or metric.get("histogram") or {}
            for point in data.get("dataPoints", ()):
                yield Point(
                    metric=metric.get("name", ""),
                    resource=resource,
                    attributes=_attributes(point),
                    start=int(point.get("startTimeUnixNano", 0)),
                    time=int(point.get("timeUnixNano", 0)),
                    is_delta=data.get("aggregationTemporality") == _DELTA,
                    value=float(point.get("asInt") or point.get("asDouble") or point.get("sum") or 0),
                    count=int(point.get("count", 0)),
                )


def schema_version(export: Export) -> int:
    """The newest version of our schema in the export; 0 if it names none."""
    scopes = (scoped["scope"] for kind in ("Spans", "Metrics") for _, scoped in _our_scopes(export, kind))
    return max((_attributes(scope).integer(registry.VERSION_KEY) or 0 for scope in scopes), default=0)


def _our_scopes(export: Export, kind: str) -> Iterator[tuple[Attributes, _Json]]:
    for of_resource in export.get(f"resource{kind}", ()):
        for scoped in of_resource.get(f"scope{kind}", ()):
            if scoped.get("scope", {}).get("name") == registry.SCOPE:
                yield _attributes(of_resource.get("resource", {})), scoped


def _attributes(owner: _Json) -> Attributes:
    return Attributes((pair.get("key", ""), _value(pair.get("value", {}))) for pair in owner.get("attributes", ()))


def _value(any_value: _Json) -> object:
    if "intValue" in any_value:
        return int(any_value["intValue"])
    if "doubleValue" in any_value:
        return float(any_value["doubleValue"])
    if "arrayValue" in any_value:
        return tuple(map(_value, any_value["arrayValue"].get("values", ())))
    return any_value.get("stringValue", any_value.get("boolValue"))
