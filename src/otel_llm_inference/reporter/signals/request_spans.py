"""A request's span, and a child for each of its phases."""

import math
from collections.abc import Sequence

from otel_llm_inference import text
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import Attributes, AttributeValue
from otel_llm_inference.reporter.otel.span import Span
from otel_llm_inference.reporter.otel.spans import Sampled
from otel_llm_inference.reporter.signals import preemptions, request_time, waste
from otel_llm_inference.schema import attr, span
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.requests.request import DECODE, MAX_PHASES, PREEMPTED, PREFILL, QUEUE, Phase, Request

_NAMES = {
    QUEUE: span.REQUEST_QUEUE,
    PREFILL: span.REQUEST_PREFILL,
    DECODE: span.REQUEST_DECODE,
    PREEMPTED: span.REQUEST_PREEMPTED,
}
_SPAN_IDS = (1 << 64) - 1


class RequestSpans:
    """One request's spans. They are counted when it closes, and built only when they are sent."""

    __slots__ = (
        "_built",
        "_end",
        "_engine",
        "_phases",
        "_request",
        "_transfers",
        "_waits",
        "count",
        "omitted",
        "trace",
    )

    def __init__(self, engine: Engine, request: Request, trace: Sampled, end: int) -> None:
        self._engine, self.trace, self._end = engine, trace, end
        self._request: Request | None = request
        self._phases: Sequence[Phase] = ()
        self._built: list[Span] = []
        self._waits = [(wait, times) for wait in request.compile_waits if (times := wait.until(end))]
        if request.queued is not None:  # else the scheduler is on another host, or never got it
            left_out = DECODE if request.output_tokens == 1 else None  # its only token ended it
            phases = *request.earlier_phases, request.phase
            self._phases = [phase for phase in phases if phase.start < end and phase.name != left_out]
        self._transfers = _transfers(request, end) if request.split is not None else []
        self.count = 1 + len(self._transfers) + len(self._phases) + min(len(self._waits), MAX_PHASES)
        self.omitted = request.omitted_phases + max(0, len(self._waits) - MAX_PHASES)

    def __call__(self) -> list[Span]:
        """They are built once, for the history and all exporters, and then the request is no longer kept."""
        if (request := self._request) is not None:
            self._built = self._build(request)
            self._request = None
        return self._built

    def _build(self, request: Request) -> list[Span]:
        end, trace = self._end, self.trace
        (trace_id, own), parent_id, state, links = trace.ids, trace.parent_id, trace.state, trace.links
        start, error = request.arrival, request.error_type
        known = self._attributes(request)
        spans = [Span(span.REQUEST, trace_id, own, parent_id, start, max(start, end), known, error, links, state)]
        for phase in self._phases:
            stop = max(phase.start, min(phase.end or request.finished_at or end, end))
            child = (own + len(spans)) % _SPAN_IDS + 1  # the same for each exporter
            spans.append(
                Span(_NAMES[phase.name], trace_id, child, own, phase.start, stop, _describe(phase), None, (), state)
            )
        for first, last in self._transfers:
            child = (own + len(spans)) % _SPAN_IDS + 1
            spans.append(Span(span.REQUEST_KV_TRANSFER, trace_id, child, own, first, last, {}, None, (), state))
        for wait, times in self._waits[:MAX_PHASES]:
            child = (own + len(spans)) % _SPAN_IDS + 1
            known = {attr.STEP_NUMBER: wait.step, attr.COMPILE_COUNT: len(wait.compiles)}
            first, last = times[0][0], times[-1][1]
            spans.append(
                Span(span.REQUEST_COMPILE_WAIT, trace_id, child, own, first, last, known, None, wait.links, state)
            )
        return spans

    def _attributes(self, request: Request) -> Attributes:
        engine = self._engine
        reason = None if request.is_session and request.answered is None else request.reason
        known: dict[str, AttributeValue | None] = {
            **engine.attributes,
            attr.REQUEST_ID: text.name(request.id),
            attr.ERROR_TYPE: request.error_type,
            attr.PROVIDER: engine.seen.name,
            attr.RESPONSE_ID: request.client_id and text.name(request.client_id),
            attr.FINISH_REASONS: reason and (reason,),
            attr.OPERATION: request.operation,
            attr.INPUT_TOKENS: request.input_tokens,
            attr.OUTPUT_TOKENS: request.output_tokens,
            attr.FIRST_STEP: request.first_step,
            attr.LAST_STEP: request.last_step,
            attr.INCOMPLETE: request.incomplete or None,
            attr.TIME_TO_FIRST_TOKEN: request.first_token and _seconds(request.arrival, request.first_output),
            attr.TENANT: request.tenant and text.name(request.tenant),
            attr.SESSION: request.session,
            **_describe_serving(request),
            **request_time.describe(request, self._end, is_exported=bool(self.trace)),
        }
        if request.queued is not None:
            waited = sum([stop - start for _, times in self._waits for start, stop in times])
            known |= {
                attr.MAX_TOKENS: None if request.is_session else request.queued.max_tokens,
                attr.IGNORES_EOS: request.queued.ignores_eos or None,
                attr.PRIORITY: request.queued.priority,
                **_describe_output(engine, request),
                attr.CACHED_TOKENS: request.cached_tokens,
                attr.PREFIX_TOKENS: request.prefix_tokens,
                attr.PREFIX_ID: request.prefix_id,
                attr.LOADED_TOKENS: request.loaded_tokens or None,
                **{attr.MISSED_TOKENS[cause]: tokens for cause, tokens in (request.misses or {}).items()},
                **_describe_earlier(request),
                attr.RESUMED_TOKENS: request.resumed_tokens,
                attr.RECOMPUTED_TOKENS: request.recomputed_tokens,
                attr.PREEMPTIONS: request.preemptions,
                attr.COMPILE_WAIT_SECONDS: waited / 1e9,
                **_describe_blocks(engine, request, self._end),
                **_describe_half(engine, request),
                **waste.describe(request.wasted),
            }
        if request.measured is not None:
            known[attr.DEVICE_BYTES_PEAK] = request.measured.device_bytes
            known[attr.HOST_BYTES_PEAK] = request.measured.host_bytes
        return {key: value for key, value in known.items() if value is not None}


def _transfers(request: Request, end: int) -> list[tuple[int, int]]:
    holds = zip(request.holds, [*(time for time, _ in request.holds[1:]), end], strict=False)
    return [(start, min(stop, end)) for (start, why), stop in holds if why == "kv_transfer" and start < end]


def _seconds(start: int | None, end: int | None) -> float | None:
    return None if start is None or end is None else (end - start) / 1e9


def _describe_output(engine: Engine, request: Request) -> dict[str, AttributeValue | None]:
    known: dict[str, AttributeValue | None] = {
        attr.IS_RUNAWAY: request.is_runaway or None,
        attr.CORRUPTED_STEP: request.corrupted_step,
    }
    if request.finished is not None and request.finished.drafts is not None:
        known[attr.DRAFTED_TOKENS], known[attr.ACCEPTED_TOKENS] = request.finished.drafts
        known[attr.OUTPUT_STEPS] = None if request.incomplete else request.outputs
    elif not engine.outputs.are_tokens:
        known[attr.ACCEPTED_TOKENS] = request.accepted_tokens or None
    return known


def _describe_earlier(request: Request) -> dict[str, AttributeValue | None]:
    known: dict[str, AttributeValue | None] = {}
    if divergence := request.divergence:
        known |= {attr.DIVERGED_AT: divergence.at, attr.DIVERGED_FROM: divergence.request}
    if turn := request.previous_turn:
        known |= {
            attr.PREVIOUS_ID: turn.request,
            attr.PREVIOUS_TOKENS: turn.prompt_tokens,
            attr.PREVIOUS_SECONDS: turn.nanoseconds / 1e9,
            attr.PREVIOUS_ELSEWHERE: not turn.is_on_same_engine or None,
            attr.PREVIOUS_DIFFERS_AT: turn.differs_at,
        }
    return known


def _describe_half(engine: Engine, request: Request) -> dict[str, AttributeValue | None]:
    if (split := request.split) is None:
        return {}
    known: dict[str, AttributeValue | None] = {attr.ENGINE_ROLE: split.half}
    if split.half == "decode":
        size, bytes = engine.scheduler.descriptions.get("layout", {}).get("block_size"), engine.cache.block_bytes
        known |= {
            attr.PREFILL_ID: split.prefill_id and text.name(split.prefill_id),
            attr.CACHED_TOKENS: request.cached_tokens - request.loaded_tokens,
            attr.LOADED_TOKENS: None,
            attr.TRANSFERRED_TOKENS: request.loaded_tokens,
            attr.TRANSFERRED_BYTES: math.ceil(request.loaded_tokens / size) * bytes
            if isinstance(size, int) and size and bytes
            else None,
        }
    return known


def _describe_serving(request: Request) -> dict[str, AttributeValue | None]:
    if (received := request.received) is None:
        return {}
    known: dict[str, AttributeValue | None] = {attr.LORA: received.lora and text.name(received.lora)}
    if received.is_served or received.preparation:
        known |= {
            attr.ENGINE_TIME_TO_FIRST_TOKEN: _seconds(request.queued_at, request.first_token),
            attr.ENGINE_SECONDS: _seconds(request.queued_at, request.finished_at),
            attr.HTTP_SECONDS: _seconds(0, received.preparation.get("http")),
            **{key: _seconds(0, received.preparation.get(name)) for name, key in attr.PREPARATION_SECONDS.items()},
            attr.LAG_BEFORE_SECONDS: received.lag_before / 1e9 or None,
            attr.IS_STREAMED: False if received.is_unstreamed and not request.was_refused else None,
        }
    return known


def _describe(phase: Phase) -> Attributes:
    if isinstance(phase.cause, events.RequestPreempted):
        return preemptions.describe(phase.cause)
    return {attr.STEP_NUMBER: phase.cause.step} if phase.cause else {}


def _describe_blocks(engine: Engine, request: Request, end: int) -> dict[str, AttributeValue | None]:
    held, cache = request.occupancy, engine.cache
    device, shared, host = zip(*held.holdings, strict=True) if held.holdings else (None, None, None)
    known: dict[str, AttributeValue | None] = {}
    if "device" in cache.tiers:
        known = {
            attr.DEVICE_BLOCKS_PEAK: held.device_peak,
            attr.DEVICE_BYTES_PEAK: cache.block_bytes and held.device_peak * cache.block_bytes,
            attr.SHARED_BLOCKS_PEAK: held.shared_peak if cache.knows_sharing else None,
            attr.BLOCK_SECONDS: held.block_seconds(end),
            attr.TIMELINE_SECONDS: [(min(time, end) - request.arrival) // 1000 / 1e6 for time in held.times] or None,
            attr.TIMELINE_DEVICE: device,
            attr.TIMELINE_SHARED: shared if cache.knows_sharing else None,
        }
    if "host" in cache.tiers:
        known |= {
            attr.HOST_BLOCKS_PEAK: held.host_peak,
            attr.HOST_BYTES_PEAK: cache.block_bytes and held.host_peak * cache.block_bytes,
            attr.TIMELINE_HOST: host,
        }
    return known
