"""Requests, kept small enough for hundreds of thousands of them, and the columns of their table."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

from otel_llm_inference.report.telemetry import EngineKey, Span
from otel_llm_inference.schema import attr, span


@dataclass(slots=True)
class Request:
    """A figure that the engine did not give is None."""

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
    shares_blocks: bool
    timeline_seconds: "array[float]"
    timeline_device: "array[int]"
    timeline_host: "array[int]"
    queued_seconds: float | None = None
    preempted_seconds: float | None = None


class Column(NamedTuple):
    field: str
    heading: str
    unit: str  # "s", or "" for a plain number


COLUMNS = (
    Column("device_blocks_peak", "GPU peak blocks", ""),
    Column("host_blocks_peak", "CPU peak blocks", ""),
    Column("block_seconds", "Block-seconds", ""),
    Column("preemptions", "Preemptions", ""),
    Column("queued_seconds", "Queued", "s"),
    Column("preempted_seconds", "Paused", "s"),
    Column("compile_wait_seconds", "Lost to compiles", "s"),
    Column("seconds", "Total", "s"),
)


class Requests:
    """Joins each request with its children, which may come before it or in another file."""

    def __init__(self) -> None:
        self._requests: list[tuple[int, Request]] = []
        self._waits: dict[str, dict[int, int]] = {span.REQUEST_QUEUE: {}, span.REQUEST_PREEMPTED: {}}

    def add_wait(self, wait: Span) -> None:
        nanoseconds, parent = self._waits[wait.name], hash((wait.trace_id, wait.parent_id))
        nanoseconds[parent] = nanoseconds.get(parent, 0) + wait.end - wait.start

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
            shares_blocks=bool(known.integer(attr.SHARED_BLOCKS_PEAK)),
            timeline_seconds=array("d", known.numbers(attr.TIMELINE_SECONDS)),
            timeline_device=array("q", known.integers(attr.TIMELINE_DEVICE)),
            timeline_host=array("q", known.integers(attr.TIMELINE_HOST)),
        )
        self._requests.append((hash((found.trace_id, found.span_id)), request))

    def by_arrival(self) -> list[Request]:
        queued, preempted = self._waits[span.REQUEST_QUEUE], self._waits[span.REQUEST_PREEMPTED]
        for key, request in self._requests:
            if key in queued:
                request.queued_seconds = queued[key] / 1e9
            if key in preempted or request.preemptions == 0:
                request.preempted_seconds = preempted.get(key, 0) / 1e9
        return sorted((request for _, request in self._requests), key=lambda each: (each.start, each.id))


def _as_float(number: float | None) -> float | None:
    return None if number is None else float(number)


def largest_first(request: Request) -> tuple[float, ...]:
    return -(request.device_blocks_peak or 0), -(request.block_seconds or 0), -request.seconds


def known_columns(requests: list[Request]) -> list[Column]:
    return [column for column in COLUMNS if any(getattr(each, column.field) is not None for each in requests)]
