"""Requests, kept small enough for hundreds of thousands of them, and the columns of their table."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from otel_llm_inference.report.model import reuse
from otel_llm_inference.report.model.reuse import Reuse
from otel_llm_inference.report.model.telemetry import Attributes, EngineKey
from otel_llm_inference.schema import outcomes, span
from otel_llm_inference.schema.parts import Causes, Delay, TenantDelay

PHASES = {
    span.REQUEST_QUEUE: "queue",
    span.REQUEST_PREFILL: "prefill",
    span.REQUEST_DECODE: "decode",
    span.REQUEST_PREEMPTED: "preempted",
    span.REQUEST_KV_TRANSFER: "transfer",
}
RESPONSE_PREFIXES = ("", "cmpl-", "chatcmpl-")  # that a server puts before a client's X-Request-Id
_NO_WASTE = Attributes()  # shared, since most requests have none


class Phase(Struct, frozen=True, order=True, gc=False):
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
    start: int
    seconds: float
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    preemptions: int | None
    recomputed_tokens: int | None
    compile_wait_seconds: float | None
    time_to_first_token: float | None
    error_type: str | None
    finish_reason: str | None
    incomplete: bool
    is_unstreamed: bool  # its client had nothing until its end
    lag_before: float  # its server's event loop was held up for so long just before it read it
    parts: dict[str, float]
    half: str | None  # prefill or decode, or both once they are joined
    prefill_id: str | None
    trace_id: str = ""
    response_id: str | None = None
    tenant: str | None = None
    device_blocks_peak: int | None = None
    host_blocks_peak: int | None = None
    shared_blocks_peak: int | None = None
    block_seconds: float | None = None
    timeline_seconds: Sequence[float] = ()
    timeline_device: Sequence[int] = ()
    timeline_host: Sequence[int] = ()
    delayed_by: tuple[Delay, ...] = ()
    transferred_tokens: int | None = None
    transferred_bytes: int | None = None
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
            "aborted" if self.finish_reason == "abort" else "unread" if self.lease and self.was_unread else None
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
        for each in self.phases:
            if each.name == "prefill":
                return each.start
        return None

    @property
    def end(self) -> int:
        return self.start + round(self.seconds * 1e9)

    @property
    def compile_seconds(self) -> float | None:
        """Its wait for compiles, in its own steps or behind others'. The oldest recordings have only the first."""
        return self.parts.get("compile", self.compile_wait_seconds)


class Column(NamedTuple):
    """A figure in the table of requests."""

    field: str
    heading: str
    unit: str  # "s", or "" for a plain number


COLUMNS = (
    Column("seconds", "Total", "s"),
    Column("time_to_first_token", "TTFT", "s"),
    Column("time_per_output_token", "TPOT", "s"),
    Column("device_blocks_peak", "Peak KV blocks", ""),
    Column("host_blocks_peak", "Peak CPU blocks", ""),
    Column("block_seconds", "Block-seconds", ""),
    Column("preemptions", "Preemptions", ""),
    Column("queued_seconds", "Queued", "s"),
    Column("preempted_seconds", "Preempted", "s"),
    Column("interference_seconds", "Lost to others", "s"),
    Column("compile_seconds", "Lost to compiles", "s"),
)


def largest_first(request: Request) -> tuple[float, ...]:
    return -(request.device_blocks_peak or 0), -(request.block_seconds or 0), -request.seconds


def known_columns(requests: list[Request]) -> list[Column]:
    return [column for column in COLUMNS if any(getattr(each, column.field) is not None for each in requests)]
