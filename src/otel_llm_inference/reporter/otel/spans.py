"""Samples request traces, and queues finished spans whose ids and times were fixed elsewhere."""

import random
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec import Struct
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import sampling
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_llm_inference import text
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal.events import Attributes
from otel_llm_inference.otel_setup import sdk_setup
from otel_llm_inference.reporter.otel.history import History
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.span import Span
from otel_llm_inference.reporter.otel.span_queue import Build, Priority, SpanQueue
from otel_llm_inference.schema import attr, metric, span

_NOTABLE = frozenset((span.STEP, span.STEP_RANK, span.PREEMPTION, span.KV_CACHE_RETAINED))
_NO_CALLER = Context()
USUAL_SPANS = 4  # a request, and its queue, prefill and decode
FULL_SPANS = 5_000  # then no request joins
MAX_SPANS = 10_000  # those that had joined may have many more than is usual
_RECENT_TRACES = 8_192


class Sampled(Struct, frozen=True, gc=False):
    """A request trace that the sampler wants."""

    ids: SpanIds
    parent_id: int | None
    state: trace.TraceState | None
    links: tuple[SpanIds, ...] = ()  # to its caller, whose trace was full


class Spans:
    """Where signals hand in their spans: it samples request traces, and fills each exporter's queue and the history."""

    def __init__(
        self, queues: Sequence[SpanQueue], sampler: sampling.Sampler, metrics: Metrics, history: History | None = None
    ) -> None:
        self.queues, self.history = queues, history
        self._sampler = sampler
        self._metrics = metrics
        self._sizes = TraceSizes()
        self._random_bits = random.Random().getrandbits  # not the module's own, which engines seed
        self.is_muted = False

    def sample(
        self, name: str, headers: Mapping[str, str] | None, own_trace: int | None = None, is_wanted: bool = False
    ) -> Sampled | None:
        context, trace_id, parent_id = self._caller(headers, own_trace)
        result = self._sampler.should_sample(context, trace_id, name)
        if result.decision is not sampling.Decision.RECORD_AND_SAMPLE and not is_wanted:
            return None
        sampled = Sampled(SpanIds(trace_id, self._random_bits(64) or 1), parent_id, result.trace_state)
        is_alone = parent_id is None and own_trace is None
        return sampled if is_alone or self._sizes.admits_request(trace_id) else self._apart(sampled)

    def unsampled(self, headers: Mapping[str, str] | None) -> Sampled:
        """The ids of a request that only the history keeps."""
        _, trace_id, parent_id = self._caller(headers, None)
        return Sampled(SpanIds(trace_id, self._random_bits(64) or 1), parent_id, None)

    def _caller(self, headers: Mapping[str, str] | None, own_trace: int | None) -> tuple[Context, int, int | None]:
        context = TraceContextTextMapPropagator().extract(headers) if headers else _NO_CALLER
        if headers and (caller := trace.get_current_span(context).get_span_context()).is_valid:
            return context, caller.trace_id, caller.span_id
        return context, own_trace or self._random_bits(128) or 1, None

    def placed(self, sampled: Sampled, spans: int) -> Sampled:
        """Where a request goes, now that its spans are counted."""
        return sampled if self._sizes.has_room_for(sampled.ids.trace_id, spans) else self._apart(sampled)

    def _apart(self, sampled: Sampled) -> Sampled:
        own = SpanIds(self._random_bits(128) or 1, sampled.ids.span_id)
        caller = (SpanIds(sampled.ids.trace_id, sampled.parent_id),) if sampled.parent_id else ()
        return Sampled(own, None, sampled.state, caller)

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

    def keep(self, count: int, build: Build, priority: Priority) -> None:
        """In the history alone. A recording leaves out the requests that the sampler does not want."""
        if self.history and (self.history.keeps_unsampled or priority is Priority.INCIDENT):
            self._store(count, build, priority)

    def _store(self, count: int, build: Build, priority: Priority) -> None:
        if self.history and not self.is_muted:
            self.history.put(count, build, priority)

    def end_history(self, seconds: float, has_ended: bool) -> None:
        """This comes before the last exports, which may wait for a collector that is down."""
        if history := self.history:
            self.history = None
            sdk_setup.run_briefly(partial(history.close, has_ended), seconds=seconds)

    def send_later(self, count: int, build: Build, priority: Priority) -> None:
        self._store(count, build, priority)
        self.export(count, build, priority)

    def export(self, count: int, build: Build, priority: Priority) -> None:
        """To the exporters alone."""
        if self.queues and not self.is_muted:
            self._metrics.add(metric.SPANS, (), count)
            for queue in self.queues:
                queue.put(count, build, priority)


class TraceSizes:
    """How many spans we have added to each caller's trace. Jaeger will not open one of tens of thousands."""

    def __init__(self) -> None:
        self._spans: OrderedDict[int, int] = OrderedDict()

    def admits_request(self, trace_id: int) -> bool:
        return self._add(trace_id, USUAL_SPANS, FULL_SPANS)

    def has_room_for(self, trace_id: int, spans: int) -> bool:
        """For a request that was admitted, now that its spans are counted."""
        return spans <= USUAL_SPANS or self._add(trace_id, spans - USUAL_SPANS, MAX_SPANS)

    def _add(self, trace_id: int, spans: int, limit: int) -> bool:
        before = self._spans.pop(trace_id, 0)
        self._spans[trace_id] = before + spans if (fits := before + spans <= limit) else before
        if len(self._spans) > _RECENT_TRACES:
            self._spans.popitem(last=False)
        return fits
