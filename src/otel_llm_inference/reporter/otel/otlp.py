"""Encodes spans and metrics as OTLP, and hands them to a connection in requests that the collector can take."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.metrics.export import Metric, MetricsData, ResourceMetrics, ScopeMetrics
from opentelemetry.sdk.resources import Resource

from otel_llm_inference.reporter.otel import wire
from otel_llm_inference.reporter.otel.connection import Connection
from otel_llm_inference.reporter.otel.delivery import Attempt, deliver
from otel_llm_inference.reporter.otel.sdk_spans import readable
from otel_llm_inference.reporter.otel.span import Span


class OtlpSink:
    """A sink that encodes spans as OTLP itself."""

    def __init__(self, connection: Connection, resource: Resource) -> None:
        self._connection = connection
        [of_resource] = encode_spans([readable(Span("", 1, 1, None, 0, 0, {}), 0, resource)]).resource_spans
        of_scope = of_resource.scope_spans.pop()
        del of_scope.spans[:]
        self._resource, self._scope = of_resource.SerializeToString(), of_scope.SerializeToString()

    def __call__(self, spans: Iterable[Span], epoch: int) -> Iterator[Attempt]:
        return deliver(list(spans), partial(self.encode, epoch=epoch), self._connection.send)

    def encode(self, spans: Iterable[Span], epoch: int) -> bytes:
        return wire.request(self._resource, self._scope, wire.encode(spans, epoch))


class Point(NamedTuple):
    """A metric's data point, with what encloses it in an export."""

    resource: ResourceMetrics
    scope: ScopeMetrics
    metric: Metric
    value: Any


def points_of(data: MetricsData) -> list[Point]:
    return [
        Point(resource, scope, metric, value)
        for resource in data.resource_metrics
        for scope in resource.scope_metrics
        for metric in scope.metrics
        for value in metric.data.data_points
    ]


def metrics_data(points: Sequence[Point]) -> MetricsData:
    """The reverse of `points_of`, for any run of its points."""
    resources = []
    for of_resource in _runs(points, "resource"):
        scopes = []
        for of_scope in _runs(of_resource, "scope"):
            metrics = []
            for of_metric in _runs(of_scope, "metric"):
                metric, values = of_metric[0].metric, [point.value for point in of_metric]
                data: Any = metric.data  # mypy finds no type of point that fits every kind of metric
                metrics.append(replace(metric, data=replace(data, data_points=values)))
            scopes.append(replace(of_scope[0].scope, metrics=metrics))
        resources.append(replace(of_resource[0].resource, scope_metrics=scopes))
    return MetricsData(resources)


def encode_points(points: Sequence[Point]) -> bytes:
    return encode_metrics(metrics_data(points)).SerializeToString()


def _runs(points: Sequence[Point], field: str) -> Iterator[list[Point]]:
    return (list(run) for _, run in groupby(points, lambda point: id(getattr(point, field))))
