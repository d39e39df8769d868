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
from otel_llm_inference.reporter.signals.worst_ttft import WorstTtft
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.settings import Settings
from otel_llm_inference.state.engine import Engine, Labels
from otel_llm_inference.state.kv_cache.cache import Retained
from otel_llm_inference.state.requests.request import Request


def _gen_ai_labels(engine: Engine, request: Request) -> Labels:
    return *engine.labels, (attr.OPERATION, request.operation or "text_completion"), (attr.PROVIDER, engine.seen.name)


def _has_succeeded(request: Request) -> bool:
    return request.reason != "abort" and not request.error_type


class _Unsampled(Sampled, frozen=True, gc=False):
    """The ids of a closed request that only the history has. It is false, so that nothing links to it."""

    def __bool__(self) -> bool:
        return False


class RequestSignals:
    """The traces and histograms of a launch's requests."""

    def __init__(self, spans: Spans, metrics: Metrics, settings: Settings) -> None:
        self._spans = spans
        self._metrics = metrics
        self._is_dumped = bool(settings.dump_dir)
        self._slow_ns = settings.keep_slow_seconds * 1e9
        self._worst_ttft = WorstTtft(self._slow_ns)
        self.outcomes = Outcomes(metrics)
        self.tenants = Tenants(metrics)

    def ids_of(self, engine: Engine, request: Request | None) -> SpanIds | None:
        """None if its trace is not sampled."""
        if request is None:
            return None
        if request.trace is None:
            # An id names the trace only with the dump on, because requests that use the same id then share one.
            name = (request.received and request.received.group) or (request.id if self._is_dumped else None)
            own = ids.trace_of_request(engine.instance, name) if name else None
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

    def first_token(self, engine: Engine, request: Request, time: int) -> None:
        if request.half == "prefill":
            return
        labels, seconds = _gen_ai_labels(engine, request), (time - request.arrival) / 1e9
        self._metrics.record(metric.TIME_TO_FIRST_TOKEN, labels, seconds, self.ids_of(engine, request))

    def next_tokens(self, engine: Engine, gap: int, count: int, example: Request | None) -> None:
        self._metrics.record(metric.INTER_TOKEN_LATENCY, engine.labels, gap / 1e9, self.ids_of(engine, example), count)

    def closed(self, engine: Engine, request: Request, end: int) -> None:
        trace = self._send_trace(engine, request, end)
        # Only the scheduler's host counts a request that has one, so that nothing counts twice.
        if request.queued is not None or request.was_refused:
            self._count_duration(engine, request, end, trace)
            self.tenants.closed(engine.labels, request, end)
        if request.queued is not None:
            self._count_tpot(engine, request, end, trace)
            self._count_usage(engine, request, end, trace)

    def _send_trace(self, engine: Engine, request: Request, end: int) -> SpanIds | None:
        """Return the request span's ids, if it is sampled or kept."""
        is_kept = bool(self._slow_ns and (request.error_type or end - request.arrival >= self._slow_ns))
        if not self.ids_of(engine, request) and is_kept:
            request.trace = self._sample(request, None, is_wanted=True)
        if not request.is_closed:
            if request.trace:
                self._queue_spans(engine, request, end, is_kept)
            elif self._spans.history and self._spans.history.keeps_unsampled:
                self._keep_unsampled(engine, request, end)
            if self._slow_ns and not self._spans.is_muted:
                self._worst_ttft.add(engine, request, end)
        return self.ids_of(engine, request)

    def _keep_unsampled(self, engine: Engine, request: Request, end: int) -> None:
        made = self._spans.unsampled(request.trace_headers)
        request.trace = _Unsampled(made.ids, made.parent_id, None)
        spans = RequestSpans(engine, request, request.trace, end)
        self._spans.keep(spans.count, spans, Priority.NOTABLE if request.error_type else Priority.ORDINARY)

    def keep_worst_ttft(self, time: int | None) -> None:
        """Trace the worst TTFT of a period that is over, unless it is traced. With no time, the launch is over."""
        if (worst := self._worst_ttft.take(time)) and not worst.request.trace:
            stored = worst.request.trace.ids.trace_id if isinstance(worst.request.trace, _Unsampled) else None
            worst.request.trace = self._sample(worst.request, stored, is_wanted=True)
            self._queue_spans(*worst, is_kept=True, is_stored=stored is not None)

    def _queue_spans(self, engine: Engine, request: Request, end: int, is_kept: bool, is_stored: bool = False) -> None:
        if request.trace:
            spans = RequestSpans(engine, request, request.trace, end)
            spans.trace = request.trace = self._spans.placed(request.trace, spans.count)
            priority = Priority.NOTABLE if is_kept or request.error_type else Priority.ORDINARY
            (self._spans.export if is_stored else self._spans.send_later)(spans.count, spans, priority)
            if spans.omitted:
                self._metrics.dropped("rate_cap", spans.omitted)

    def _count_duration(self, engine: Engine, request: Request, end: int, trace: SpanIds | None) -> None:
        seconds, is_handed_on = (end - request.arrival) / 1e9, request.half == "prefill" and _has_succeeded(request)
        self.outcomes.closed(engine, request, end, is_handed_on)
        if is_handed_on:  # it counts where it ends
            self._metrics.record(metric.PREFILL_HALF_DURATION, engine.labels, seconds, trace)
        else:
            failure: Labels = ((attr.ERROR_TYPE, error),) if (error := request.error_type) else ()
            self._metrics.record(metric.REQUEST_DURATION, _gen_ai_labels(engine, request) + failure, seconds, trace)

    def _count_tpot(self, engine: Engine, request: Request, end: int, trace: SpanIds | None) -> None:
        # Between a session's tokens lies the wait for its input.
        tokens = 0 if request.is_session else request.output_tokens or 0
        if request.first_output is not None and tokens > 1 and _has_succeeded(request):
            in_engine = (request.measured and request.measured.last_token) or min(request.finished_at or end, end)
            last_token = end if request.is_streamed else in_engine + request.reply_delay
            seconds = max(0, last_token - request.first_output) / 1e9 / (tokens - 1)
            self._metrics.record(metric.TIME_PER_OUTPUT_TOKEN, _gen_ai_labels(engine, request), seconds, trace)
            self._metrics.record(metric.FINE_TIME_PER_OUTPUT_TOKEN, engine.labels, seconds, trace)

    def _count_usage(self, engine: Engine, request: Request, end: int, trace: SpanIds | None) -> None:
        for tier in engine.cache.tiers:
            peak = request.occupancy.device_peak if tier == "device" else request.occupancy.host_peak
            self._metrics.record(metric.KV_REQUEST_PEAK, engine.labelled((attr.TIER, tier)), peak, trace)

    def lease_ended(self, engine: Engine, retained: Retained, time: int) -> None:
        if (request := retained.request) is None:
            return
        if (is_sampled := bool(self.ids_of(engine, request))) or isinstance(request.trace, _Unsampled):
            parent: SpanIds = request.trace.ids
            known = engine.attributes | {attr.KV_BLOCKS: retained.blocks}
            known[attr.LEASE_EXPIRED] = retained.has_expired(time)
            made = [
                Span(
                    span.REQUEST_KV_LEASE, *ids.child_of(parent), parent.span_id, retained.since, time, known, None, ()
                )
            ]
            (self._spans.send_later if is_sampled else self._spans.keep)(1, lambda: made, Priority.ORDINARY)

    def blocks_retained(self, engine: Engine, retained: Retained, time: int, is_over: bool) -> None:
        attributes = engine.attributes | {attr.REQUEST_ID: text.name(retained.id)}
        attributes[attr.KV_BLOCKS], attributes[attr.RETENTION_ENDED] = retained.blocks, is_over
        links = [trace] if (trace := self.ids_of(engine, retained.request)) else []
        self._spans.send(span.KV_CACHE_RETAINED, ids.new_trace(), None, retained.since, time, attributes, links=links)
