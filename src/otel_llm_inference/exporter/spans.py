"""Samples request traces, and queues finished spans whose ids and times were fixed elsewhere."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import sampling
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_llm_inference import text
from otel_llm_inference.exporter.span import Span
from otel_llm_inference.exporter.span_queue import Build, Priority, SpanQueue
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal.events import Attributes
from otel_llm_inference.schema import attr, span

_NOTABLE = frozenset((span.STEP, span.STEP_RANK, span.PREEMPTION, span.KV_CACHE_RETAINED))
_NO_CALLER = Context()


class Sampled(NamedTuple):
    """A request trace that the sampler wants."""

    ids: SpanIds
    parent_id: int | None
    state: trace.TraceState | None


class Spans:
    def __init__(self, queues: Sequence[SpanQueue], sampler: sampling.Sampler) -> None:
        self.queues = queues
        self._sampler = sampler
        self._random_bits = random.Random().getrandbits  # not the module's own, which engines seed
        self.is_muted = False

    def sample(self, name: str, headers: Mapping[str, str] | None, own_trace: int | None = None) -> Sampled | None:
        context, trace_id, parent_id = _NO_CALLER, own_trace or self._random_bits(128) or 1, None
        if headers:
            context = TraceContextTextMapPropagator().extract(headers)
            if (caller := trace.get_current_span(context).get_span_context()).is_valid:
                trace_id, parent_id = caller.trace_id, caller.span_id
        result = self._sampler.should_sample(context, trace_id, name)
        if result.decision is not sampling.Decision.RECORD_AND_SAMPLE:
            return None
        return Sampled(SpanIds(trace_id, self._random_bits(64) or 1), parent_id, result.trace_state)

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
    ) -> None:
        """`error` is a type and a message."""
        attributes = {**attributes, attr.ERROR_TYPE: error[0]} if error else attributes
        message = text.encodable(error[1] or error[0]) if error else None
        made = [Span(name, *span_ids, parent_id, start, max(start, end), attributes, message, links)]
        self.send_later(1, lambda: made, Priority.NOTABLE if name in _NOTABLE else Priority.INCIDENT)

    def send_later(self, count: int, build: Build, priority: Priority) -> None:
        if not self.is_muted:
            for queue in self.queues:
                queue.put(count, build, priority)
