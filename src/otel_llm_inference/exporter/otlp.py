"""Sends spans that we have encoded through the stock exporter's connection, retries and settings."""

from collections.abc import Iterable
from typing import Any

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import SpanExportResult

from otel_llm_inference.exporter import wire
from otel_llm_inference.exporter.sdk_spans import readable
from otel_llm_inference.exporter.span import Span


class OtlpSink:
    def __init__(self, exporter: Any, resource: Resource) -> None:
        self._exporter = exporter
        [of_resource] = encode_spans([readable(Span("", 1, 1, None, 0, 0, {}), 0, resource)]).resource_spans
        of_scope = of_resource.scope_spans.pop()
        del of_scope.spans[:]
        self._resource, self._scope = of_resource.SerializeToString(), of_scope.SerializeToString()
        if self._is_grpc(exporter):
            exporter._translate_data = lambda _: self._request

    @classmethod
    def fits(cls, exporter: Any) -> bool:
        """The exporters take only the SDK's spans in public. If their insides move, that slower way is used."""
        is_http = hasattr(getattr(exporter, "_client", None), "export")
        return type(exporter).__module__.startswith("opentelemetry.exporter.otlp.proto.") and (
            is_http or cls._is_grpc(exporter)
        )

    @staticmethod
    def _is_grpc(exporter: Any) -> bool:
        return hasattr(exporter, "_translate_data")

    def __call__(self, spans: Iterable[Span], epoch: int) -> bool:
        encoded = self.encode(spans, epoch)
        if not self._is_grpc(self._exporter):
            return bool(self._exporter._client.export(encoded).success)
        self._request = ExportTraceServiceRequest.FromString(encoded)
        return self._exporter.export(self._request.resource_spans[0].scope_spans[0].spans) is SpanExportResult.SUCCESS

    def encode(self, spans: Iterable[Span], epoch: int) -> bytes:
        return wire.request(self._resource, self._scope, wire.encode(spans, epoch))
