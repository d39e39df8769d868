"""Who sent a request, and when: its trace context, its arrival time, its tenant and its session."""

import hashlib
from collections.abc import Mapping
from typing import Protocol

from opentelemetry import baggage, trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_llm_inference import launch, text
from otel_llm_inference.capture.wall_clock import Stamps
from otel_llm_inference.schema.outcomes import UNAUTHORISED

_stamps = Stamps()
_propagator = TraceContextTextMapPropagator()
_FIELDS = _propagator.fields
_PLAUSIBLE_AGE_SECONDS = 3600
_HEADER_CHARACTERS = 512  # the W3C limit for tracestate
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_SECRET_HEADERS = (*_KEY_HEADERS, "proxy-authorization", "cookie")


def caller_context(headers: Mapping[str, str] | None) -> dict[str, str] | None:
    """The active span, unless the request names a different trace. The reporter does the parsing."""
    named = {key: headers[key][:_HEADER_CHARACTERS] for key in _FIELDS if key in headers} if headers else {}
    if (span := trace.get_current_span()) is trace.INVALID_SPAN:
        return named or None
    active = span.get_span_context()
    if active.is_valid and ("traceparent" not in named or f"{active.trace_id:032x}" in named["traceparent"]):
        named = {}
        _propagator.inject(named)
    return named or None


def since_wall_time(seconds: float) -> int:
    """Nanoseconds since an engine's own arrival stamp. A caller may have set it from some other clock."""
    age = _stamps.age(seconds * 1e9)
    return int(age) if 0 <= age < _PLAUSIBLE_AGE_SECONDS * 1e9 else 0


class HttpRequest(Protocol):
    """The parts of an HTTP request that can name a tenant."""

    user: object
    has_reached_handler: bool

    def headers(self) -> dict[str, str]: ...

    def header(self, name: bytes) -> str | None: ...


def tenant_of(
    exchange: HttpRequest | None, lora: str | None = None, given: Mapping[str, str] | None = None
) -> str | None:
    """`given`: headers that the caller passed to the engine itself."""
    if (source := launch.settings.tenant) == "off":
        return None
    kind, _, name = source.partition(":")
    if kind == "lora":
        found: object = lora
    elif kind == "user":
        found = exchange and exchange.user
    else:
        headers = exchange.headers() if exchange else {}
        if given:
            headers = {key.lower(): value for key, value in given.items()} | headers
        found = _tenant_in(headers, kind, name)
    return text.name(str(found)) if found else None


def _tenant_in(headers: Mapping[str, str], kind: str, name: str) -> object:
    if kind == "api_key":
        return _digest(next(filter(None, map(headers.get, _KEY_HEADERS)), None))
    if kind == "header":
        return (_digest if name.lower() in _SECRET_HEADERS else _utf8)(headers.get(name.lower()))
    return baggage.get_baggage(name, W3CBaggagePropagator().extract(headers))


def session_of(exchange: HttpRequest | None, given: object = None) -> str | None:
    """`given`: the session that the engine has taken from the body or from that header, if it knows of sessions."""
    header = exchange.header(b"x-session-id") if exchange else None
    if not (given or header):
        return None
    found = given if given and given != header else _utf8(header)
    return text.name(found) if isinstance(found, str) and found else None


def tenant_of_rejected(exchange: HttpRequest, status: int) -> str | None:
    """A credential names a tenant only if the server took it: a rate limiter can answer before the key is checked."""
    kind, _, name = launch.settings.tenant.partition(":")
    is_credential = kind == "api_key" or (kind == "header" and name.lower() in _SECRET_HEADERS)
    if status in UNAUTHORISED or (is_credential and not exchange.has_reached_handler):
        return None
    return tenant_of(exchange)


def _utf8(header: str | None) -> str | None:
    """A server reads headers as Latin-1, and clients write names in UTF-8."""
    return header and header.encode("latin-1", "backslashreplace").decode("utf-8", "backslashreplace")


def _digest(credentials: str | None) -> str | None:
    """The same on every host, and with or without a scheme such as `Bearer`."""
    key = (credentials or "").strip().rpartition(" ")[2]
    return f"key-{hashlib.sha256(key.encode('utf-8', 'replace')).hexdigest()[:12]}" if key else None
