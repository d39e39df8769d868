"""Who sent a request, and when."""

from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_llm_inference.capture.wall_clock import Stamps

_stamps = Stamps()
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
    age = _stamps.age(seconds * 1e9)
    return int(age) if 0 <= age < _PLAUSIBLE_AGE_SECONDS * 1e9 else 0
