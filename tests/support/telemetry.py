"""Received spans and metric points as plain values. Names are given without our `llm_inference.` prefix."""

import time
from dataclasses import dataclass

PREFIX = "llm_inference."


def _value(value):
    kind = value.WhichOneof("value")
    return [_value(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)


def _attributes(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


class _Attributed:
    def get(self, key, default=None):
        return self.attributes.get(PREFIX + key, self.attributes.get(key, default))

    def __getitem__(self, key):
        assert self.get(key) is not None, f"{self.name} has no {key}: {self.attributes}"
        return self.get(key)

    def matches(self, name, wanted):
        return self.name in (name, PREFIX + name) and all(self.get(key) == value for key, value in wanted.items())


@dataclass
class Span(_Attributed):
    name: str
    scope: str
    trace_id: str
    id: str
    parent_id: str
    start: int
    end: int
    attributes: dict
    links: list
    error: str | None
    resource: dict
    size: int
    arrived: int

    @property
    def seconds(self):
        return (self.end - self.start) / 1e9


@dataclass
class Point(_Attributed):
    name: str
    scope: str
    time: int
    attributes: dict
    value: float  # a histogram's sum
    count: int | None
    exemplar_traces: list
    resource: dict


class Telemetry:
    def __init__(self):
        self.all_spans = []
        self.exports = []

    def add_spans(self, request):
        self.all_spans += [
            Span(
                span.name,
                scoped.scope.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                _attributes(span.attributes),
                [link.span_id.hex() for link in span.links],
                span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
                _attributes(group.resource.attributes),
                span.ByteSize(),
                time.time_ns(),
            )
            for group in request.resource_spans
            for scoped in group.scope_spans
            for span in scoped.spans
        ]

    def add_metrics(self, request):
        points = [
            Point(
                metric.name,
                scoped.scope.name,
                point.time_unix_nano,
                _attributes(point.attributes),
                point.sum if hasattr(point, "sum") else getattr(point, point.WhichOneof("value")),
                getattr(point, "count", None),
                [exemplar.trace_id.hex() for exemplar in point.exemplars],
                _attributes(group.resource.attributes),
            )
            for group in request.resource_metrics
            for scoped in group.scope_metrics
            for metric in scoped.metrics
            for point in getattr(metric, metric.WhichOneof("data")).data_points
            if scoped.scope.name == "otel_llm_inference"
        ]
        if points:
            self.exports.append(points)

    def spans(self, name, where=None):
        return sorted((span for span in self.all_spans if span.matches(name, where or {})), key=lambda span: span.start)

    def span(self, name, where=None):
        found = self.spans(name, where)
        assert len(found) == 1, f"{len(found)} spans match {name} {where}"
        return found[0]

    def children(self, parent, name=None):
        return [span for span in (self.spans(name) if name else self.all_spans) if span.parent_id == parent.id]

    def ancestors(self, span):
        by_id = {each.id: each for each in self.all_spans}
        while span := by_id.get(span.parent_id):
            yield span

    def points(self, name, where=None, export=None):
        """The points of one export: by default, the last."""
        return [point for point in export or self.exports[-1] if point.matches(name, where or {})]

    def total(self, name, where=None, export=None):
        points = self.points(name, where, export)
        assert points, f"no points match {name} {where}"
        return sum(point.value for point in points)

    def samples(self, name, where=None):
        return sum(point.count for point in self.points(name, where))

    def history(self, name, where=None):
        return [point for export in self.exports for point in self.points(name, where, export)]
