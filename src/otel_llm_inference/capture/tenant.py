"""Who sent a request, from the source that the user has chosen."""

import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from opentelemetry import baggage
from opentelemetry.baggage.propagation import W3CBaggagePropagator

from otel_llm_inference import launch, text
from otel_llm_inference.schema.statuses import UNAUTHORISED

if TYPE_CHECKING:
    from otel_llm_inference.capture.server.http import Exchange

_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_SECRET_HEADERS = (*_KEY_HEADERS, "proxy-authorization", "cookie")


def of(exchange: "Exchange | None", lora: str | None = None, given: Mapping[str, str] | None = None) -> str | None:
    """`given`: headers that the caller passed to the engine itself."""
    if (source := launch.settings.tenant) == "off":
        return None
    kind, _, name = source.partition(":")
    headers = {key.lower(): value for key, value in (given or {}).items()} | (exchange.headers() if exchange else {})
    found: object = lora
    if kind == "user":
        found = exchange and exchange.user
    elif kind == "api_key":
        found = _digest(next((headers[each] for each in _KEY_HEADERS if headers.get(each)), None))
    elif kind == "header":
        found = (
            _digest(headers.get(name.lower())) if name.lower() in _SECRET_HEADERS else _utf8(headers.get(name.lower()))
        )
    elif kind == "baggage":
        found = baggage.get_baggage(name, W3CBaggagePropagator().extract(headers))
    return text.name(str(found)) if found else None


def of_rejected(exchange: "Exchange", status: int) -> str | None:
    """A credential names a tenant only if the server took it: a rate limiter can answer before the key is checked."""
    kind, _, name = launch.settings.tenant.partition(":")
    is_credential = kind == "api_key" or (kind == "header" and name.lower() in _SECRET_HEADERS)
    if status in UNAUTHORISED or (is_credential and not exchange.has_reached_handler):
        return None
    return of(exchange)


def _utf8(header: str | None) -> str | None:
    """A server reads headers as Latin-1, and clients write names in UTF-8."""
    return header and header.encode("latin-1", "backslashreplace").decode("utf-8", "backslashreplace")


def _digest(credentials: str | None) -> str | None:
    """The same on every host, and with or without a scheme such as `Bearer`."""
    key = (credentials or "").strip().rpartition(" ")[2]
    return f"key-{hashlib.sha256(key.encode('utf-8', 'replace')).hexdigest()[:12]}" if key else None
