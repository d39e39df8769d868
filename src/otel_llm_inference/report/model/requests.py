"""Requests, kept small enough for hundreds of thousands of them, and the columns of their table."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_llm_inference.report.model import reuse
from otel_llm_inference.report.model.reuse import Reuse, Turn
from otel_llm_inference.report.model.telemetry import Attributes, EngineKey, Span
from otel_llm_inference.schema import attr, outcomes, span
from otel_llm_inference.schema.parts import Causes, Delay, TenantDelay, main_preparation

PHASES = {
    span.REQUEST_QUEUE: "queue",
    span.REQUEST_PREFILL: "prefill",
    span.REQUEST_DECODE: "decode",
    span.REQUEST_PREEMPTED: "preempted",
    span.REQUEST_KV_TRANSFER: "transfer",
}
RESPONSE_PREFIXES = ("", "cmpl-", "chatcmpl-")  # that a server puts before a client's X-Request-Id
_OF_WASTE = frozenset(attr.OF_WASTE)
_NO_WASTE = Attributes()  # shared, since most requests have none
_PART_OF = {key: part for part, key in attr.TIME_IN.items()}


class Phase(NamedTuple):
    """A stretch of a request's life, such as its time in the queue."""

    start: int
    end: int
    name: str


class Lease(NamedTuple):
    """The blocks that a node kept for a KV transfer after the request had ended there."""

    blocks: int
    seconds: float
    has_expired: bool


@dataclass(slots=True)
class Request:
    """One traced request. A figure that the engine did not give is None."""

    id: str
    model: str | None
    engine: EngineKey
    trace_id: str
    start: int
    seconds: float
    input_tokens: int | None
    output_tokens: int | None
    device_blocks_peak: int | None
    host_blocks_peak: int | None
    block_seconds: float | None
    preemptions: int | None
    recomputed_tokens: int | None
    compile_wait_seconds: float | None
    error_type: str | None
    incomplete: bool
    shared_blocks_peak: int
    lag_before: float  # its server's event loop was held up for so long just before it read it
    timeline_seconds: "array[float]"
    timeline_device: "array[int]"
    timeline_host: "array[int]"
    response_id: str | None
    tenant: str | None
    time_to_first_token: float | None
    cached_tokens: int | None
    finish_reason: str | None
    parts: dict[str, float]
    delayed_by: tuple[Delay, ...]
    half: str | None  # prefill or decode, or both once they are joined
    prefill_id: str | None
    transferred_tokens: int | None
    transferred_bytes: int | None
    is_unstreamed: bool = False  # its client had nothing until its end
    max_tokens: int | None = None
    ignores_eos: bool = False
    priority: int | None = None  # as its client gave it. None for the engine's default
    delayed_by_tenants: tuple[TenantDelay, ...] = ()
    own_call_seconds: float = 0
    lower_priority_seconds: float = 0
    step_seconds: float | None = None  # its share of steps
    caused_queueing: float = 0  # seconds, summed over its victims
    caused_interference: float = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of its drafts
    output_steps: int = 0  # that gave it tokens, if its engine counts drafts
    is_runaway: bool = False
    corrupted_step: int | None = None  # the first in which its logits held NaNs
    prefix_tokens: int | None = None  # with which its prompt begins as an earlier request did, cached or not
    prefix_id: str | None = None  # that request's
    session: str | None = None
    reuse: Reuse = reuse.NOTHING
    preparation: tuple[str, float] | None = None  # the activity that took most of its `server` part, with its seconds
    lease: Lease | None = None
    prefill_half: "Request | None" = None
    phases: Sequence[Phase] = ()
    queued_seconds: float | None = None
    preempted_seconds: float | None = None
    waste: Attributes = field(default_factory=lambda: _NO_WASTE)  # those of its span's attributes that are about waste
    is_at_edge: bool = False  # of a window, which lacks some of the requests that it shared the engine with
    held_until: int = 0  # for one that arrived before a window: when it was admitted, or else when the window began

    @property
    def causes(self) -> Causes:
        return Causes(
            self.delayed_by,
            self.delayed_by_tenants,
            self.own_call_seconds,
            self.lower_priority_seconds,
            self.preparation,
        )

    @property
    def interference_seconds(self) -> float | None:
        return self.parts.get("interference", 0.0) if self.parts else None

    @property
    def outcome(self) -> str | None:
        """None if it succeeded."""
        return self.error_type or (
            "aborted" if self.finish_reason == "abort" else "unread" if self.was_unread else None
        )

    @property
    def was_unread(self) -> bool:
        """It was prefilled for a decode node that never came."""
        return self.half == "prefill" and self.lease is not None and self.lease.has_expired

    @property
    def was_read_late(self) -> bool:
        if not (self.prefill_half and self.lease and self.lease.has_expired and self.transferred_tokens):
            return False
        left = min(each.start for each in self.phases if each.name == "proxy")
        return any(each.name == "transfer" and each.end - left > self.lease.seconds * 1e9 for each in self.phases)

    def wasted(self, attribute: str) -> float:
        return self.waste.number(attribute) or 0

    def waited(self, kind: str) -> float:
        if kind == "queueing" and not self.parts:
            return self.queued_seconds or 0
        return outcomes.waited(kind, self.parts)

    def has_setback(self, kind: str) -> bool:
        if kind in outcomes.WAITS:
            return outcomes.is_long_wait(kind, self.waited(kind), self.seconds)
        is_second = self.half in ("decode", "both")
        return is_second and outcomes.has_failed_transfer(self.recomputed_tokens, self.input_tokens, self.preemptions)

    @property
    def proxy_seconds(self) -> float:
        return sum(each.end - each.start for each in self.phases if each.name == "proxy") / 1e9

    @property
    def was_abandoned(self) -> bool:
        return self.outcome == "aborted" and outcomes.was_abandoned(
            self.seconds, self.parts, self.output_tokens, self.is_unstreamed, self.lag_before
        )

    @property
    def time_per_output_token(self) -> float | None:
        return outcomes.time_per_output_token(self.seconds, self.time_to_first_token, self.output_tokens)

    @property
    def admitted_at(self) -> int | None:
        """When it was first scheduled."""
        return next((each.start for each in self.phases if each.name == "prefill"), None)

    @property
    def end(self) -> int:
        return self.start + round(self.seconds * 1e9)


class Column(NamedTuple):
    """A figure in the table of requests."""

    field: str
    heading: str
    unit: str  # "s", or "" for a plain number


COLUMNS = (
    Column("seconds", "Total", "s"),
    Column("time_to_first_token", "TTFT", "s"),
    Column("time_per_output_token", "TPOT", "s"),
    Column("device_blocks_peak", "GPU peak blocks", ""),
    Column("host_blocks_peak", "CPU peak blocks", ""),
    Column("block_seconds", "Block-seconds", ""),
    Column("preemptions", "Preemptions", ""),
    Column("queued_seconds", "Queued", "s"),
    Column("preempted_seconds", "Preempted", "s"),
    Column("interference_seconds", "Lost to others", "s"),
    Column("compile_wait_seconds", "Lost to compiles", "s"),
)


class Requests:
    """A builder that joins each request with its child spans, which may come before it or in another file."""

    def __init__(self) -> None:
        self._requests: list[tuple[int, Request]] = []
        self._leases: dict[int, Lease] = {}
        self._phases: dict[int, list[Phase]] = {}

    def add_lease(self, found: Span) -> None:
        blocks, has_expired = found.attributes.integer(attr.KV_BLOCKS), found.attributes.get(attr.LEASE_EXPIRED)
        self._leases[hash((found.trace_id, found.parent_id))] = Lease(blocks or 0, found.seconds, has_expired is True)

    def add_phase(self, found: Span) -> None:
        phases = self._phases.setdefault(hash((found.trace_id, found.parent_id)), [])
        phases.append(Phase(found.start, found.end, PHASES[found.name]))

    def add(self, found: Span) -> None:
        known = found.attributes
        request = Request(
            id=known.text(attr.REQUEST_ID) or "",
            model=known.text(attr.MODEL),
            engine=found.engine,
            trace_id=found.trace_id,
            start=found.start,
            seconds=found.seconds,
            input_tokens=known.integer(attr.INPUT_TOKENS),
            output_tokens=known.integer(attr.OUTPUT_TOKENS),
            device_blocks_peak=known.integer(attr.DEVICE_BLOCKS_PEAK),
            host_blocks_peak=known.integer(attr.HOST_BLOCKS_PEAK),
            block_seconds=_as_float(known.number(attr.BLOCK_SECONDS)),
            preemptions=known.integer(attr.PREEMPTIONS),
            recomputed_tokens=known.integer(attr.RECOMPUTED_TOKENS),
            compile_wait_seconds=_as_float(known.number(attr.COMPILE_WAIT_SECONDS)),
            error_type=known.text(attr.ERROR_TYPE),
            incomplete=known.get(attr.INCOMPLETE) is True,
            shared_blocks_peak=known.integer(attr.SHARED_BLOCKS_PEAK) or 0,
            lag_before=known.number(attr.LAG_BEFORE_SECONDS) or 0,
            timeline_seconds=array("d", known.numbers(attr.TIMELINE_SECONDS)),
            timeline_device=array("q", known.integers(attr.TIMELINE_DEVICE)),
            timeline_host=array("q", known.integers(attr.TIMELINE_HOST)),
            response_id=known.text(attr.RESPONSE_ID),
            tenant=known.text(attr.TENANT),
            time_to_first_token=_as_float(known.number(attr.TIME_TO_FIRST_TOKEN)),
            cached_tokens=known.integer(attr.CACHED_TOKENS),
            finish_reason=next(iter(known.texts(attr.FINISH_REASONS)), None),
            parts={
                _PART_OF[key]: float(known[key]) for key in known if key in _PART_OF and (known.number(key) or 0) > 0
            },
            delayed_by=_delays(known),
            half=known.text(attr.ENGINE_ROLE),
            prefill_id=known.text(attr.PREFILL_ID),
            transferred_tokens=known.integer(attr.TRANSFERRED_TOKENS),
            transferred_bytes=known.integer(attr.TRANSFERRED_BYTES),
            is_unstreamed=known.get(attr.IS_STREAMED) is False,
            max_tokens=known.integer(attr.MAX_TOKENS),
            ignores_eos=known.get(attr.IGNORES_EOS) is True,
            priority=known.integer(attr.PRIORITY),
            delayed_by_tenants=_tenant_delays(known),
            own_call_seconds=known.number(attr.OWN_CALL_SECONDS) or 0,
            lower_priority_seconds=known.number(attr.LOWER_PRIORITY_SECONDS) or 0,
            step_seconds=_as_float(known.number(attr.STEP_SECONDS)),
            caused_queueing=known.number(attr.CAUSED["queueing"]) or 0,
            caused_interference=known.number(attr.CAUSED["interference"]) or 0,
            drafted_tokens=known.integer(attr.DRAFTED_TOKENS) or 0,
            accepted_tokens=known.integer(attr.ACCEPTED_TOKENS) or 0,
            output_steps=known.integer(attr.OUTPUT_STEPS) or 0,
            is_runaway=known.get(attr.IS_RUNAWAY) is True,
            corrupted_step=known.integer(attr.CORRUPTED_STEP),
            prefix_tokens=known.integer(attr.PREFIX_TOKENS),
            prefix_id=known.text(attr.PREFIX_ID),
            session=known.text(attr.SESSION),
            reuse=reuse.of(known),
        )
        activities = {name: known.number(key) or 0 for name, key in attr.PREPARATION_SECONDS.items()}
        request.preparation = main_preparation(activities, request.parts)
        if wasted := _OF_WASTE.intersection(known):
            request.waste = Attributes({key: known[key] for key in wasted})
        self._requests.append((hash((found.trace_id, found.span_id)), request))

    def by_arrival(self) -> list[Request]:
        for key, request in self._requests:
            request.phases, request.lease = sorted(self._phases.get(key, ())), self._leases.get(key)
            if request.time_to_first_token is None and request.output_tokens:  # the first release left it out
                ends = [each.start for each in request.phases if each.name == "decode"]
                ends += [request.end] if request.output_tokens == 1 else []
                request.time_to_first_token = (ends[0] - request.start) / 1e9 if ends else None
            request.queued_seconds = _seconds_in("queue", request.phases)
            request.preempted_seconds = _seconds_in("preempted", request.phases)
            if request.preempted_seconds is None and request.preemptions == 0:
                request.preempted_seconds = 0.0
        requests = sorted((request for _, request in self._requests), key=lambda each: (each.start, each.id))
        _follow_sessions_across_launches(requests)
        return requests


def _follow_sessions_across_launches(in_order: Sequence[Request]) -> None:
    """A reporter knows only the turns of its own launch, and a load balancer may have sent the last to a replica."""
    last: dict[tuple[str | None, str | None, str], Request] = {}
    for request in in_order:
        if request.session and request.input_tokens and not request.half:
            before = last.get(key := (request.model, request.tenant, request.session))
            if before is not None and before.engine.launch != request.engine.launch:
                turn = Turn(before.id, before.input_tokens or 0, (request.start - before.start) / 1e9, True, None)
                request.reuse = request.reuse._replace(previous_turn=turn)
            last[key] = request


def _seconds_in(name: str, phases: Sequence[Phase]) -> float | None:
    times = [each.end - each.start for each in phases if each.name == name]
    return sum(times) / 1e9 if times else None


def _delays(known: Attributes) -> tuple[Delay, ...]:
    if not (ids := known.texts(attr.DELAYED_BY_IDS)):
        return ()
    tenants = [each or None for each in known.texts(attr.DELAYED_BY_TENANTS)] or [None] * len(ids)
    ranks = [int(each) if each >= 0 else None for each in known.numbers(attr.DELAYED_BY_RANKS)] or [None] * len(ids)
    parts, seconds = known.texts(attr.DELAYED_BY_PARTS), known.numbers(attr.DELAYED_BY_SECONDS)
    work = known.texts(attr.DELAYED_BY_WORK) or ["prefill"] * len(ids)
    elsewhere = known.numbers(attr.DELAYED_BY_OTHER_SECONDS) or [0.0] * len(ids)
    sequences = known.integers(attr.DELAYED_BY_SEQUENCES) or [1] * len(ids)
    responses = [each or None for each in known.texts(attr.DELAYED_BY_RESPONSES)] or [None] * len(ids)
    return tuple(map(Delay, ids, tenants, parts, seconds, ranks, work, elsewhere, sequences, responses))


def _tenant_delays(known: Attributes) -> tuple[TenantDelay, ...]:
    if not (names := known.texts(attr.BY_TENANT_NAMES)):
        return ()
    parts, seconds = known.texts(attr.BY_TENANT_PARTS), known.numbers(attr.BY_TENANT_SECONDS)
    elsewhere = known.numbers(attr.BY_TENANT_OTHER_SECONDS) or [0.0] * len(names)
    return tuple(map(TenantDelay, names, parts, seconds, elsewhere))


def _as_float(number: float | None) -> float | None:
    return None if number is None else float(number)


def largest_first(request: Request) -> tuple[float, ...]:
    return -(request.device_blocks_peak or 0), -(request.block_seconds or 0), -request.seconds


def known_columns(requests: list[Request]) -> list[Column]:
    return [column for column in COLUMNS if any(getattr(each, column.field) is not None for each in requests)]
