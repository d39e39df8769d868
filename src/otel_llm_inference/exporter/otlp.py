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
from otel_llm_inference.exporter.span_queue import Unavailable

_WORTH_RETRYING = (None, 429, 502, 503, 504)  # no answer, and the statuses that OTLP names


class _RetryableCodes(frozenset[Any]):
    """The gRPC exporter does not say why it failed, but it looks each failure's code up in this."""

    has_last_failure = False

    def __contains__(self, code: Any) -> bool:
        is_retryable = super().__contains__(code)
        # That one also answers a message that is too large, which would hold up the queue for good.
        self.has_last_failure = is_retryable and code.name != "RESOURCE_EXHAUSTED"
        return is_retryable


class OtlpSink:
    def __init__(self, exporter: Any, resource: Resource) -> None:
        self._exporter = exporter
        [of_resource] = encode_spans([readable(Span("", 1, 1, None, 0, 0, {}), 0, resource)]).resource_spans
        of_scope = of_resource.scope_spans.pop()
        del of_scope.spans[:]
        self._resource, self._scope = of_resource.SerializeToString(), of_scope.SerializeToString()
        if self._is_grpc(exporter):
            exporter._translate_data = lambda _: self._request
            exporter._retryable_error_codes = self._retryable = _RetryableCodes(exporter._retryable_error_codes)

    @classmethod
    def fits(cls, exporter: Any) -> bool:
        """The exporters take only the SDK's spans in public. If their insides move, that slower way is used."""
        is_http = hasattr(getattr(exporter, "_client", None), "export")
        return type(exporter).__module__.startswith("opentelemetry.exporter.otlp.proto.") and (
            is_http or cls._is_grpc(exporter)
        )

    @staticmethod
    def _is_grpc(exporter: Any) -> bool:
        return hasattr(exporter, "_translate_data") and hasattr(exporter, "_retryable_error_codes")

    def __call__(self, spans: Iterable[Span], epoch: int) -> bool:
        encoded = self.encode(spans, epoch)
        if self._is_grpc(self._exporter):
            self._request = ExportTraceServiceRequest.FromString(encoded)
            result = self._exporter.export(self._request.resource_spans[0].scope_spans[0].spans)
            has_succeeded, may_retry = result is SpanExportResult.SUCCESS, self._retryable.has_last_failure
        else:
            answer = self._exporter._client.export(encoded)
            has_succeeded, may_retry = bool(answer.success), answer.status_code in _WORTH_RETRYING
        if may_retry and not has_succeeded:
            raise Unavailable
        return has_succeeded

    def encode(self, spans: Iterable[Span], epoch: int) -> bytes:
        return wire.request(self._resource, self._scope, wire.encode(spans, epoch))
