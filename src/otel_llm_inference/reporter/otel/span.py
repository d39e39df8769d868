"""A finished span, as plain values. The SDK's own costs ten times as much to build."""

from collections.abc import Sequence

from msgspec import Struct
from opentelemetry.trace import TraceState

from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal.events import Attributes


class Span(Struct, gc=False):
    """A finished span."""

    name: str
    trace_id: int
    span_id: int
    parent_id: int | None
    start: int  # monotonic, as is the end
    end: int
    attributes: Attributes
    error: str | None = None  # its status message
    links: Sequence[SpanIds] = ()
    state: TraceState | None = None
    dropped_attributes: int = 0
