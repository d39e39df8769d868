"""What a request's tokens and its end add to histograms and traces."""

from msgspec.structs import replace

from otel_llm_inference import ids, text
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.span import Span
from otel_llm_inference.reporter.otel.span_queue import Priority
from otel_llm_inference.reporter.otel.spans import Sampled, Spans
from otel_llm_inference.reporter.signals.outcomes import Outcomes
from otel_llm_inference.reporter.signals.request_spans import RequestSpans
from otel_llm_inference.reporter.signals.tenants import Tenants
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.schema.parts import PARTS
from otel_llm_inference.settings import Settings
from otel_llm_inference.state.engine import Engine, Labels
from otel_llm_inference.state.kv_cache.cache import Retained
from otel_llm_inference.state.requests.request import Request


def _gen_ai_labels(request: Request) -> Labels:
    operation, engine = request.operation or "text_completion", request.engine
    return *engine.labels, (attr.OPERATION, operation), (attr.PROVIDER, engine.seen.name)


class Requests:
    def __init__(self, spans: Spans, metrics: Metrics, settings: Settings) -> None:
        self._spans = spans
        self._metrics = metrics
        self._is_dumped = bool(settings.dump_dir)
        self._slow_ns = settings.keep_slow_seconds * 1e9
        self._outcomes = Outcomes(metrics)
        self.tenants = Tenants(metrics)

    def ids_of(self, request: Request | None) -> SpanIds | None:
        """None if its trace is not sampled."""
        if request is None:
            return None
        if request.trace is None:
            # An id names the trace only with the dump on, because requests that use the same id then share one.
            name = (request.received and request.received.group) or (request.id if self._is_dumped else None)
            own = ids.trace_of_request(request.engine.instance, name) if name else None
            request.trace = self._sample(request, own) or False
        trace: Sampled | None = request.trace
        return trace.ids if trace else None

    def _sample(self, request: Request, own: int | None, is_wanted: bool = False) -> Sampled | None:
        """Both halves of a split request get one trace even if their proxy passes no context."""
        first = ids.of_prefill(request.split.prefill_id) if request.split and request.split.prefill_id else None
        sampled = self._spans.sample(span.REQUEST, request.trace_headers, first.trace_id if first else own, is_wanted)
        if sampled is None or first is None:
            return sampled
        first = first._replace(trace_id=sampled.ids.trace_id)
        if request.half == "prefill":
            return replace(sampled, ids=first)
        return replace(sampled, links=(*sampled.links, first))

    def first_token(self, request: Request, time: int) -> None:
        if request.half == "prefill":
            return
        labels, seconds = _gen_ai_labels(request), (time - request.arrival) / 1e9
        self._metrics.record(metric.TIME_TO_FIRST_TOKEN, labels, seconds, self.ids_of(request))

    def next_tokens(self, engine: Engine, gap: int, count: int, example: Request | None) -> None:
        self._metrics.record(metric.INTER_TOKEN_LATENCY, engine.labels, gap / 1e9, self.ids_of(example), count)

    def closed(self, request: Request, end: int) -> None:
        trace, error_type = self.ids_of(request), request.error_type
        is_kept = bool(self._slow_ns and (error_type or end - request.arrival >= self._slow_ns))
        if is_kept and not trace:
            request.trace = self._sample(request, None, is_wanted=True)
            trace = self.ids_of(request)
        if trace and not request.is_closed:
            spans = RequestSpans(request, request.trace, end)
            spans.trace = request.trace = self._spans.placed(request.trace, spans.count)
            trace = spans.trace.ids
            self._spans.send_later(spans.count, spans, Priority.NOTABLE if error_type or is_kept else Priority.ORDINARY)
            if spans.omitted:
                self._metrics.dropped("rate_cap", spans.omitted)
        # Only the scheduler's host counts a request that has one, so that nothing counts twice.
        if request.queued is None and not request.was_refused:
            return
        engine, record = request.engine, self._metrics.record
        labels = _gen_ai_labels(request)
        failure: Labels = ((attr.ERROR_TYPE, error_type),) if error_type else ()
        has_succeeded = not failure and request.reason != "abort"
        is_handed_on = has_succeeded and request.half == "prefill"
        self._outcomes.closed(request, end, is_handed_on)
        if is_handed_on:  # it counts where it ends
            record(metric.PREFILL_HALF_DURATION, engine.labels, (end - request.arrival) / 1e9, trace)
        else:
            record(metric.REQUEST_DURATION, labels + failure, (end - request.arrival) / 1e9, trace)
        if request.queued is None:
            return
        if (account := request.account) is not None and not request.incomplete:
            spent = engine.totals.part_nanoseconds
            if not spent:
                spent.update(dict.fromkeys(PARTS, 0))
            for part, amount in account.parts.items():
                spent[part] += round(amount)
            self.tenants.closed(request, account, end)
        # Between a session's tokens lies the wait for its input.
        tokens = 0 if request.is_session else request.output_tokens or 0
        if request.first_output is not None and tokens > 1 and has_succeeded:
            in_engine = (request.measured and request.measured.last_token) or min(request.finished_at or end, end)
            last_token = end if request.is_streamed else in_engine
            seconds = max(0, last_token - request.first_output) / 1e9 / (tokens - 1)
            record(metric.TIME_PER_OUTPUT_TOKEN, labels, seconds, trace)
            record(metric.FINE_TIME_PER_OUTPUT_TOKEN, engine.labels, seconds, trace)
        for tier in engine.cache.tiers:
            peak = request.occupancy.device_peak if tier == "device" else request.occupancy.host_peak
            record(metric.KV_REQUEST_PEAK, engine.labelled((attr.TIER, tier)), peak, trace)

    def lease_ended(self, retained: Retained, time: int) -> None:
        if retained.request is not None and (parent := self.ids_of(retained.request)):
            known = retained.request.engine.attributes | {attr.KV_BLOCKS: retained.blocks}
            known[attr.LEASE_EXPIRED] = retained.has_expired(time)
            made = [
                Span(
                    span.REQUEST_KV_LEASE, *ids.child_of(parent), parent.span_id, retained.since, time, known, None, ()
                )
            ]
            self._spans.send_later(1, lambda: made, Priority.ORDINARY)

    def blocks_retained(self, engine: Engine, retained: Retained, time: int, is_over: bool) -> None:
        attributes = engine.attributes | {attr.REQUEST_ID: text.name(retained.id)}
        attributes[attr.KV_BLOCKS], attributes[attr.RETENTION_ENDED] = retained.blocks, is_over
        links = [trace] if (trace := self.ids_of(retained.request)) else []
        self._spans.send(span.KV_CACHE_RETAINED, ids.new_trace(), None, retained.since, time, attributes, links=links)
