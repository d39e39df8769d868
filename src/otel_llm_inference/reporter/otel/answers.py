"""Reads a collector's answer to an OTLP export, for the reporter and for `doctor`.

The SDK's exporters take any HTTP status under 400 for success and never read `partial_success`, so a login page or a
collector that rejects everything would pass.
"""

import math
import os
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Literal, NamedTuple
from urllib.parse import urljoin, urlsplit

import requests
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otel_llm_inference.log import printable
from otel_llm_inference.redaction import HIDDEN, redacted

Signal = Literal["traces", "metrics"]
MAX_RETRY_SECONDS = 300.0  # so that a wrong clock or a typing error in a proxy does not end all exports
START_THE_COLLECTOR = "Start the collector, or correct the endpoint"

_PORTS = "By convention port 4318 is for http/protobuf, and 4317 for grpc."
_CREDENTIALS = "Give its credentials in OTEL_EXPORTER_OTLP_HEADERS."
_READ_LOG = "Read the collector's log, and that of any proxy before it."
_BUSY = "Give the collector more capacity, or raise its rate limit."
_TOO_SLOW = "Check that the collector keeps up, or raise OTEL_EXPORTER_OTLP_TIMEOUT."
_RAISE_LIMIT = "Raise the limit on a request's size in the collector, and in any proxy before it."
_RETRYABLE_STATUSES = (429, 502, 503, 504)
_RETRYABLE_CODES = "CANCELLED,DEADLINE_EXCEEDED,ABORTED,OUT_OF_RANGE,UNAVAILABLE,DATA_LOSS"
_MAX_READ_CHARACTERS, _MAX_QUOTED_CHARACTERS = 4000, 300


class Failure(NamedTuple):
    """Why an export was not accepted whole."""

    # `unavailable`: the same request may pass later. `too_large`: a smaller one may. `refused`: nothing will.
    kind: Literal["unavailable", "too_large", "refused"]
    cause: str  # a clause that is safe to print
    fix: str
    retry_seconds: float = 0.0  # the wait that the collector asked for
    rejected: int | None = None  # the spans or points that `partial_success` counts
    may_have_arrived: bool = False  # though refused


def of_http(answer: requests.Response, signal: Signal) -> Failure | None:
    status = answer.status_code
    said = f"it answered {status} {_quoted(answer.reason or '')}".rstrip()
    if status < 300:
        return _of_http_body(answer, said, signal)
    if status < 400:
        fix = "If that is a login page, give the credentials in OTEL_EXPORTER_OTLP_HEADERS. "
        fix += "If not, set the endpoint to the final address."
        return Failure("refused", f"{said}{_redirect_target(answer)}, and exporters follow no redirect", fix)
    if status in (401, 403):  # the body is left out, since it often quotes the credentials
        return Failure("refused", said, _CREDENTIALS)
    if status in (404, 405):
        fix = f"OTEL_EXPORTER_OTLP_ENDPOINT takes no path, OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT takes all of "
        fix += f"it, up to /v1/{signal}. {_needs_pipeline(signal)}"
        return Failure("refused", f"{said} for {_quoted(answer.request.path_url)}", fix)
    if message := _http_error_message(answer):
        said += f": {message}"
    if status in _RETRYABLE_STATUSES:
        return Failure("unavailable", said, _BUSY if status == 429 else _READ_LOG, _retry_after(answer))
    # The OpenTelemetry Collector answers 400 to a body over its `max_request_body_size`.
    if status == 413 or "request body too large" in message:
        return Failure("too_large", said, _RAISE_LIMIT)
    return Failure("refused", said, _READ_LOG, may_have_arrived=status >= 500)


def of_http_error(error: Exception) -> Failure:
    """For a request that got no answer."""
    cause: BaseException = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    words, fix = _quoted(getattr(cause, "strerror", None) or repr(cause)), f"{START_THE_COLLECTOR}. {_PORTS}"
    if isinstance(error, requests.exceptions.SSLError):
        fix = "Use http:// if it has no TLS; for a private CA, set OTEL_EXPORTER_OTLP_CERTIFICATE."
    elif isinstance(error, requests.exceptions.ProxyError):
        words, fix = f"the proxy failed: {words}", "Add the collector's host to NO_PROXY."
    elif isinstance(error, requests.exceptions.ReadTimeout):
        words, fix = "it did not answer in time", _TOO_SLOW
    elif isinstance(error, requests.exceptions.InvalidHeader):  # its message quotes the header
        words, fix = "a header is not valid", "Correct OTEL_EXPORTER_OTLP_HEADERS."
    elif isinstance(error, ValueError):
        words, fix = "it is not a URL", "Write the endpoint as http://HOST:4318."
    return Failure("unavailable", words, fix)


def of_response(response: Any, signal: Signal, authorization: str = "") -> Failure | None:
    """For the OTLP message that comes with a success, over either protocol."""
    partial = response.partial_success
    rejected = partial.rejected_spans if signal == "traces" else partial.rejected_data_points
    if rejected <= 0:
        return None
    reason = _quoted(partial.error_message, authorization) or "no reason was given"
    return Failure("refused", f"it answered with a rejection: {reason}", "Read the collector's log.", rejected=rejected)


def of_grpc_error(error: Any, signal: Signal) -> Failure:
    code, delay = error.code().name, _retry_info(dict(error.trailing_metadata() or ()))
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):  # the details often quote the credentials
        return Failure("refused", code, _CREDENTIALS)
    said = f"{code}: {_quoted(error.details() or '')}".removesuffix(": ")
    if code == "RESOURCE_EXHAUSTED":
        if delay is None:
            return Failure("too_large", said, f"{_RAISE_LIMIT} If the limit is a quota, raise that.")
        return Failure("unavailable", said, _BUSY, delay)
    retryable = os.environ.get("OTEL_PYTHON_EXPORTER_OTLP_GRPC_RETRYABLE_ERROR_CODES") or _RETRYABLE_CODES
    if code in map(str.strip, retryable.upper().split(",")):
        start = f"{START_THE_COLLECTOR}; without TLS it starts with http://. {_PORTS}"
        fix = _BUSY if delay else {"UNAVAILABLE": start, "DEADLINE_EXCEEDED": _TOO_SLOW}.get(code, _READ_LOG)
        return Failure("unavailable", said, fix, delay or 0.0)
    fix = _needs_pipeline(signal) if code == "UNIMPLEMENTED" else _READ_LOG
    return Failure("refused", said, fix, may_have_arrived=code in ("UNKNOWN", "INTERNAL"))


def _needs_pipeline(signal: Signal) -> str:
    return f"The collector needs a {signal} pipeline; to send none, set OTEL_{signal.upper()}_EXPORTER=none."


def _of_http_body(answer: requests.Response, said: str, signal: Signal) -> Failure | None:
    content_type = answer.headers.get("Content-Type", "").lower()
    response = ExportTraceServiceResponse() if signal == "traces" else ExportMetricsServiceResponse()
    fix = f"Set the endpoint to the collector's OTLP port. {_PORTS}"
    if "html" in content_type or answer.content.lstrip().startswith(b"<"):
        fix = f"If that is a login page, give the credentials in OTEL_EXPORTER_OTLP_HEADERS. {fix}"
        return Failure("refused", f"{said} with a web page, which is no OTLP response", fix)
    if "json" in content_type:  # some vendors answer in JSON, and in a form of their own, whatever they were sent
        with suppress(json_format.ParseError, ValueError):
            json_format.Parse(answer.content, response, ignore_unknown_fields=True)
    else:
        try:
            response.ParseFromString(answer.content)
        except DecodeError:
            cause = f"{said} with {_quoted(content_type) or 'something'} that is no OTLP response"
            return Failure("refused", cause, fix, may_have_arrived=True)
    return of_response(response, signal, _authorization(answer))


def _http_error_message(answer: requests.Response) -> str:
    content_type, message = answer.headers.get("Content-Type", ""), ""
    if "protobuf" in content_type:
        with suppress(DecodeError):
            message = Status.FromString(answer.content).message
    elif "text/plain" in content_type or "json" in content_type:
        message = answer.content.decode(errors="replace")
    return _quoted(message, _authorization(answer))


def _redirect_target(answer: requests.Response) -> str:
    """Only the host is named, because a login page's path and query carry tokens."""
    if not (location := answer.headers.get("Location")):
        return ""
    target = urlsplit(urljoin(answer.url, location))
    return f", a redirect to a page of {target.scheme}://{_quoted(target.netloc.rpartition('@')[2])}"


def _retry_after(answer: requests.Response) -> float:
    text = answer.headers.get("Retry-After", "")
    try:
        seconds = float(text)
    except ValueError:
        # A date is read against the server's clock, which may differ from ours.
        seconds = (_timestamp(text) or 0) - (_timestamp(answer.headers.get("Date", "")) or time.time())
    return _bounded(seconds)


def _timestamp(http_date: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(http_date):
            return mktime_tz(parts)
    return None


def _retry_info(trailers: dict[str, bytes]) -> float | None:
    """Collectors put it in the status's details. The SDK reads only a trailer of its own, so both are accepted."""
    with suppress(DecodeError):
        details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
        found = next((each.value for each in details if each.Is(RetryInfo.DESCRIPTOR)), None)
        if (found := trailers.get("google.rpc.retryinfo-bin", found)) is not None:
            delay = RetryInfo.FromString(found).retry_delay
            return _bounded(delay.seconds + delay.nanos / 1e9)
    return None


def _bounded(seconds: float) -> float:
    return 0.0 if math.isnan(seconds) else min(max(seconds, 0.0), MAX_RETRY_SECONDS)


def _authorization(answer: requests.Response) -> str:
    """This header can come from a credential provider or the endpoint's password, and so be in no variable."""
    return str(answer.request.headers.get("Authorization", "")).rpartition(" ")[2]


def _quoted(text: str, authorization: str = "") -> str:
    """A server's words, made safe for the log."""
    text = text.replace(authorization, HIDDEN) if authorization else text
    return printable(" ".join(redacted(text[:_MAX_READ_CHARACTERS]).split())[:_MAX_QUOTED_CHARACTERS]).rstrip(".")
