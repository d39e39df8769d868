"""Sends finished spans whose ids and times were fixed elsewhere."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import sampling
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_llm_inference import ids
from otel_llm_inference.exporter import text
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal.events import Attributes
from otel_llm_inference.schema import attr, registry
from otel_llm_inference.version import __version__

UNFINISHED = ("unfinished", "the process ended first")
_CLOCK_STEP_NS = 100_000_000
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)


class Sampled(NamedTuple):
    """A request trace that the sampler wants."""

    ids: SpanIds
    parent_id: int | None
    state: trace.TraceState | None


class _GivenIds(IdGenerator):
    next = SpanIds(0, 0)

    def generate_trace_id(self) -> int:
        return self.next.trace_id

    def generate_span_id(self) -> int:
        return self.next.span_id


class Spans:
    def __init__(self, provider: trace.TracerProvider) -> None:
        self._ids = _GivenIds()
        self._sampler: sampling.Sampler = getattr(provider, "sampler", sampling.DEFAULT_ON)
        self._tracer = provider.get_tracer(
            registry.SCOPE, __version__, attributes={registry.VERSION_KEY: registry.VERSION}
        )
        # Set on our scope's tracer alone, so a caller's provider is otherwise untouched.
        vars(self._tracer).update(id_generator=self._ids, sampler=sampling.ALWAYS_ON)
        self._epoch = 0
        self.is_muted = False

    def wall_time(self, monotonic: int) -> int:
        """The offset is kept until the wall clock really moves, so that children stay inside their parents."""
        epoch = time.time_ns() - time.monotonic_ns()
        if abs(epoch - self._epoch) > _CLOCK_STEP_NS:
            self._epoch = epoch
        return self._epoch + monotonic

    def sample(self, name: str, headers: Mapping[str, str] | None, own_trace: int | None = None) -> Sampled | None:
        context = TraceContextTextMapPropagator().extract(headers) if headers else Context()
        caller = trace.get_current_span(context).get_span_context()
        trace_id = caller.trace_id if caller.is_valid else own_trace
        chosen = ids.child_of(SpanIds(trace_id, caller.span_id) if trace_id else None)
        result = self._sampler.should_sample(context, chosen.trace_id, name)
        if not result.decision.is_sampled():  # type: ignore[no-untyped-call]
            return None
        return Sampled(chosen, caller.span_id or None, result.trace_state)

    def send(
        self,
        name: str,
        span_ids: SpanIds,
        parent_id: int | None,
        start: int,
        end: int,
        attributes: Attributes,
        error: Sequence[str] | None = None,
        links: Sequence[SpanIds] = (),
        state: trace.TraceState | None = None,
    ) -> None:
        if self.is_muted:
            return
        context = Context()
        if parent_id is not None:
            parent = trace.SpanContext(span_ids.trace_id, parent_id, False, _SAMPLED, state)
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)
        self._ids.next = span_ids
        wall_start = self.wall_time(start)
        span = self._tracer.start_span(
            name,
            context,
            attributes={key: text.encodable(v) if isinstance(v, str) else v for key, v in attributes.items()},
            links=[trace.Link(trace.SpanContext(*link, True, _SAMPLED)) for link in links],
            start_time=wall_start,
        )
        if error is not None:
            span.set_attribute(attr.ERROR_TYPE, error[0])
            span.set_status(trace.StatusCode.ERROR, text.encodable(error[1]) or error[0])
        span.end(wall_start + max(0, end - start))
