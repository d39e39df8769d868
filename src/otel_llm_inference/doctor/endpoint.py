"""Sends one span to the endpoint in force with the SDK's own exporter, and reads the answer itself.

The HTTP exporter takes any status under 400 for success, so a login page or a web UI would pass.
"""

import logging
import os
from typing import Any

import requests
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider, sampling
from opentelemetry.sdk.trace.export import SpanExportResult

from otel_llm_inference import sdk_setup
from otel_llm_inference.doctor.check import Check
from otel_llm_inference.doctor.configuration import overheard
from otel_llm_inference.redaction import redacted, redacted_url

NAME = "otel-llm-inference doctor"
SECONDS = 5.0
_ENDPOINT, _PROTOCOL = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_PROTOCOL"
_PORTS = "By convention port 4318 is for http/protobuf, and 4317 for grpc."
_OTLP_PORT = f"Set the endpoint to the collector's OTLP port. {_PORTS}"
_START = "Start the collector, or correct the endpoint"
_NO_COLLECTOR = (
    f"Start a collector on this host, or set {_ENDPOINT} to one elsewhere. `otel-llm-inference run` needs none."
)


def check() -> Check:
    return _try(_for_traces(_ENDPOINT), _for_traces(_PROTOCOL) or sdk_setup.DEFAULTS[_PROTOCOL])


def _for_traces(variable: str) -> str:
    own = os.environ.get(variable.replace("OTLP_", "OTLP_TRACES_"), "").strip()
    return own or os.environ.get(variable, "").strip()


def _try(endpoint: str, protocol: str) -> Check:
    """The exporter finds the endpoint itself, as it does in the engine. `endpoint` is only for the words."""
    default = f"http://localhost:{4317 if protocol == 'grpc' else 4318} ({protocol}, the default)"
    span, where = _test_span(), f"{redacted_url(endpoint)} ({protocol})" if endpoint else default
    with overheard(logging.getLogger("opentelemetry")) as logged:
        try:
            failure = _send_by_grpc(span, logged) if protocol == "grpc" else _send_by_http(span, logged)
        except Exception as error:
            failure = f"the exporter could not be set up: {error}", "Correct the OTEL_EXPORTER_OTLP_* variables."
    if failure:
        cause, fix = failure
        fix = _NO_COLLECTOR if not endpoint and fix.startswith(_START) else fix
        return Check("problem", f"{where} did not accept a test span: {redacted(cause)}.", fix)
    trace_id = span.context.trace_id if span.context else 0
    return Check("ok", f"{where} accepted a test span, in trace {trace_id:032x}")


def _test_span() -> ReadableSpan:
    service = {} if sdk_setup.service_is_named() else {"service.name": sdk_setup.DEFAULT_SERVICE_NAME}
    provider = TracerProvider(sampling.ALWAYS_ON, Resource.create(service), shutdown_on_exit=False)
    span = provider.get_tracer(NAME).start_span(NAME)
    span.end()
    assert isinstance(span, ReadableSpan)
    return span


class _Witness(requests.Session):
    outcome: requests.Response | Exception | None = None

    def request(self, *args: Any, **kwargs: Any) -> requests.Response:
        try:
            self.outcome = response = super().request(*args, **kwargs)
        except Exception as error:
            self.outcome = error
            raise
        return response


def _send_by_http(span: ReadableSpan, logged: list[str]) -> tuple[str, str] | None:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    # A credential provider brings a session of its own, and then the exporter's word is all that there is.
    has_own_session = any(name.endswith("CREDENTIAL_PROVIDER") and "HTTP" in name for name in os.environ)
    session = _Witness()
    exporter = OTLPSpanExporter(timeout=_seconds(), session=None if has_own_session else session)
    result = exporter.export([span])
    exporter.shutdown()  # type: ignore[no-untyped-call]
    if isinstance(session.outcome, requests.Response):
        return _judge_answer(session.outcome)
    if session.outcome is not None:
        return _judge_error(session.outcome)
    return None if result is SpanExportResult.SUCCESS else (logged[-1] if logged else "it failed", _OTLP_PORT)


def _judge_answer(answer: requests.Response) -> tuple[str, str] | None:
    status, content_type = answer.status_code, answer.headers.get("Content-Type", "")
    said = f"it answered {status} {answer.reason}"
    if status in (401, 403):
        return said, "Give its credentials in OTEL_EXPORTER_OTLP_HEADERS."
    if status in (404, 405):
        fix = f"{_ENDPOINT} takes no path, OTEL_EXPORTER_OTLP_TRACES_ENDPOINT takes all of it, up to /v1/traces. "
        return f"{said} for {answer.request.path_url}", fix + "The collector needs a traces pipeline."
    if 300 <= status < 400:
        return f"{said}, and exporters follow no redirect", "Set the endpoint to the final address."
    if status >= 400:
        return said, "Read the collector's log, and that of any proxy before it."
    if answer.content and "json" in content_type:
        return None  # some vendors answer in JSON whatever they were sent
    try:
        partial = ExportTraceServiceResponse.FromString(answer.content).partial_success
    except DecodeError:
        partial = None
    if partial is None or "html" in content_type:
        return f"{said} with {content_type or 'something'} that is no OTLP response", _OTLP_PORT
    return (f"it rejected it: {partial.error_message}", "Read the collector's log.") if partial.rejected_spans else None


def _judge_error(error: Exception) -> tuple[str, str]:
    cause: BaseException = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    words = getattr(cause, "strerror", None) or redacted(repr(cause))[:200]
    if isinstance(error, requests.exceptions.SSLError):
        return words, "Use http:// if it has no TLS; for a private CA, set OTEL_EXPORTER_OTLP_CERTIFICATE."
    if isinstance(error, requests.exceptions.ProxyError):
        return f"the proxy failed: {words}", "Add the collector's host to NO_PROXY."
    if isinstance(error, ValueError):
        return "it is not a URL", "Write the endpoint as http://HOST:4318."
    return words, f"{_START}. {_PORTS}"


def _send_by_grpc(span: ReadableSpan, logged: list[str]) -> tuple[str, str] | None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    exporter = OTLPSpanExporter(timeout=_seconds())
    result = exporter.export([span])
    exporter.shutdown()
    if result is SpanExportResult.SUCCESS:
        return None
    fix = f"{_START}; without TLS it starts with http://. {_PORTS}"
    return redacted(logged[-1]).rstrip(".")[:300] if logged else "it failed", fix


def _seconds() -> float | None:
    return None if _for_traces("OTEL_EXPORTER_OTLP_TIMEOUT") else SECONDS
