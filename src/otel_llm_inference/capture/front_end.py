"""Who sent a request, and when."""

import time
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_propagator = TraceContextTextMapPropagator()
_FIELDS = _propagator.fields
_PLAUSIBLE_AGE_SECONDS = 3600
_HEADER_CHARACTERS = 512  # the W3C limit for tracestate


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
    age = time.time() - seconds
    return int(age * 1e9) if 0 <= age < _PLAUSIBLE_AGE_SECONDS else 0
