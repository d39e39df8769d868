"""The live requests of one front end and its engines: their lifetimes, and the metrics made at their end."""

from collections import OrderedDict
from collections.abc import Collection, Mapping

from otel_llm_inference import ids
from otel_llm_inference.exporter import preemptions
from otel_llm_inference.exporter.engine import Engine
from otel_llm_inference.exporter.metrics import Labels, Metrics
from otel_llm_inference.exporter.request import Request
from otel_llm_inference.exporter.spans import Sampled, Spans
from otel_llm_inference.journal import events
from otel_llm_inference.schema import attr, metric, span

# How long a request that has ended on one side waits for the other side's word. The wait begins again for as
# long as the scheduler is held up, until our patience ends.
GRACE_NS = 3_000_000_000
PATIENCE_NS = 300_000_000_000
MOST_REQUESTS = 250_000
MOST_UNQUEUED = 10_000


def gen_ai_labels(request: Request) -> Labels:
    operation = request.operation or "text_completion"
    return request.engine.labelled((attr.OPERATION, operation), (attr.PROVIDER, request.engine.name))


class Requests:
    def __init__(self, spans: Spans, metrics: Metrics, is_dumped: bool = False) -> None:
        self._is_dumped = is_dumped
        self._spans = spans
        self._metrics = metrics
        self.live: dict[str, Request] = {}
        self._ending: dict[str, Request] = {}
        # Sent before any scheduler here had told of them. One may yet do so, and that is no new request.
        self._unqueued: OrderedDict[str, Request] = OrderedDict()
        self._last_held_up = 0

    def received(self, engine: Engine, fact: events.RequestReceived, time: int) -> None:
        if fact.request in self.live:  # the id is being used again
            self._close(self.live[fact.request], time)
        trace = self._sample(engine, fact.request, fact.trace_headers)
        request = self._add(Request(fact.request, engine, min(fact.arrival, time), trace), time)
        request.client_id, request.operation = fact.client_id, fact.operation
        self._unqueued.pop(fact.request, None)

    def queued(self, engine: Engine, fact: events.RequestQueued, time: int) -> None:
        request = self.live.get(fact.request)
        if request is not None and request.queued is not None:
            self._close(request, time)
            request = None
        if late := self._unqueued.pop(fact.request, None):
            request = self._add(late, time)
        request = request or self._add(
            Request(fact.request, engine, time, self._sample(engine, fact.request, None)), time
        )
        request.engine, request.queued = engine, fact
        request.operation = request.operation or fact.operation

    def admitted(self, request: Request, fact: events.RequestAdmitted, time: int) -> None:
        if request.first_step is None:
            request.first_step, request.cached_tokens = fact.step, fact.cached_tokens
            self._count_tokens(request, "input", (request.queued and request.queued.prompt_tokens) or 0)
            self._count_tokens(request, "cached", fact.cached_tokens)
        else:
            request.resume(fact.cached_tokens)
            self._count_tokens(request, "resumed", fact.cached_tokens)
        if request.stretch.attributes.get(attr.PREEMPTION_MODE) == "swap" and request.first_token is not None:
            request.enter(span.REQUEST_DECODE, time)
        else:
            request.enter(span.REQUEST_PREFILL, time, {attr.STEP_NUMBER: fact.step})

    def preempted(self, request: Request, fact: events.RequestPreempted, time: int) -> None:
        request.preemptions += 1
        self._count_tokens(request, "recomputed", request.stop_computing(fact.computed_tokens))
        request.enter(span.REQUEST_PREEMPTED, time, preemptions.describe(fact))

    def measured(self, request: Request, fact: events.RequestMeasured) -> None:
        request.measured = fact
        self._count_tokens(request, "input", fact.prompt_tokens or 0)
        self._count_tokens(request, "output", fact.output_tokens)

    def finished(self, request: Request, fact: events.RequestFinished, time: int) -> None:
        request.finished = fact
        self._count_tokens(request, "recomputed", request.stop_computing(fact.computed_tokens))
        self._end(request, time, is_whole=request.client_id is None or request.answered is not None)

    def answered(self, fact: events.RequestAnswered, time: int) -> None:
        request = self.live.get(fact.request)
        if request is not None and request.answered is None:
            request.answered = fact
            self._end(request, time, is_whole=request.finished is not None or request.was_refused)

    def tick(self, time: int, is_held_up: bool) -> None:
        if is_held_up:
            self._last_held_up = time
        while self._ending:
            oldest = next(iter(self._ending.values()))
            end = oldest.end or 0
            if time - max(end, self._last_held_up) < GRACE_NS and time - end < PATIENCE_NS:
                return
            self._close(oldest, time)

    def keep_only(self, engine: Engine, alive: Collection[str], time: int) -> None:
        """After a gap: the scheduler's other requests ended unseen, and the front end may yet say how."""
        for request in list(self.live.values()):
            if request.engine is engine and request.queued is not None:
                request.incomplete = True
                if request.id not in alive:
                    self._end(request, time, is_whole=False)

    def scheduler_ended(self, engine: Engine, time: int) -> None:
        for request in list(self.live.values()):
            if request.engine is engine:
                self._end(request, time, is_whole=False)

    def close(self, time: int) -> None:
        for request in list(self.live.values()):
            self._close(request, time)

    def _sample(self, engine: Engine, request: str, headers: Mapping[str, str] | None) -> Sampled | None:
        # Only with the dump on, because requests that use the same id then share a trace.
        own_trace = ids.trace_of_request(engine.instance, request) if self._is_dumped else None
        return self._spans.sample(span.REQUEST, headers, own_trace)

    def _add(self, request: Request, time: int) -> Request:
        if len(self.live) >= MOST_REQUESTS:
            oldest = next(iter(self.live.values()))
            oldest.incomplete = True
            self._close(oldest, time)
        self.live[request.id] = request
        return request

    def _end(self, request: Request, time: int, is_whole: bool) -> None:
        request.end = request.end or time
        if is_whole:
            self._close(request, time)
        else:
            self._ending.setdefault(request.id, request)

    def _close(self, request: Request, time: int) -> None:
        del self.live[request.id]
        self._ending.pop(request.id, None)
        if request.incomplete and request.reason is None:
            self._metrics.dropped("request_lost")
            return
        end = request.end or time
        if not request.is_sent:
            request.send(self._spans, end)
        if request.omitted_stretches:
            self._metrics.dropped("rate_cap", request.omitted_stretches)
        # Only the scheduler's host counts a request that has one, so that nothing counts twice.
        if request.queued is not None or request.was_refused:
            self._measure(request, end)
        elif request.answered is not None:
            self._unqueued[request.id] = request
            if len(self._unqueued) > MOST_UNQUEUED:
                self._unqueued.popitem(last=False)

    def _measure(self, request: Request, end: int) -> None:
        labels, record = gen_ai_labels(request), self._metrics.record
        failure: Labels = ((attr.ERROR_TYPE, request.error_type),) if request.error_type else ()
        record(metric.REQUEST_DURATION, labels + failure, (end - request.arrival) / 1e9, request.ids)
        if request.queued is None:
            return
        if request.is_session and request.first_step is not None and request.input_tokens is not None:
            self._count_tokens(request, "input", request.input_tokens - (request.queued.prompt_tokens or 0))
        # Between a session's tokens lies the wait for its input.
        tokens = 0 if request.is_session else request.output_tokens or 0
        if request.first_token is not None and tokens > 1 and not failure and request.reason != "abort":
            last_token = (request.measured and request.measured.last_token) or end
            seconds = max(0, last_token - request.first_token) / 1e9 / (tokens - 1)
            record(metric.TIME_PER_OUTPUT_TOKEN, labels, seconds, request.ids)
        for tier in request.engine.tiers:
            peak = request.occupancy.device_peak if tier == "device" else request.occupancy.host_peak
            record(metric.KV_REQUEST_PEAK, request.engine.labelled((attr.TIER, tier)), peak, request.ids)

    def _count_tokens(self, request: Request, kind: str, count: int) -> None:
        self._metrics.add(metric.TOKENS, request.engine.labelled((attr.TOKEN_TYPE, kind)), count)
