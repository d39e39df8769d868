"""Each start-up as rows of bars."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from otel_llm_inference.report import compiles, startup_time
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.startup_time import Startup
from otel_llm_inference.report.telemetry import Span
from otel_llm_inference.report.wording import shortened
from otel_llm_inference.schema import attr, span

MOST_STARTUPS = 4
MOST_ROWS = 40
_COLOURS = {span.COMPILE: "compile", span.WARMUP: "warmup", span.WARMUP_PHASE: "warmup", span.MODEL_LOAD: "load"}


class Row(NamedTuple):
    label: str
    detail: str
    depth: int
    colour: str
    left: float  # percent, as is the width
    width: float
    seconds: float


class Waterfall(NamedTuple):
    model: str | None
    seconds: float
    error_type: str | None
    rows: list[Row]
    part_count: int


def build(recorded: Recorded) -> list[Waterfall]:
    return [
        Waterfall(
            each.root.attributes.text(attr.MODEL),
            each.root.seconds,
            each.root.attributes.text(attr.ERROR_TYPE),
            list(_rows(each)),
            len(each.parts),
        )
        for each in recorded.startups[:MOST_STARTUPS]
    ]


def _rows(startup: Startup) -> Iterator[Row]:
    root, whole = startup.root, max(1, startup.root.end - startup.root.start)
    longest = heapq.nlargest(MOST_ROWS, startup.parts, key=lambda each: each.seconds)
    parts = sorted(longest, key=lambda each: (each.start, -each.end))
    has_ranks = len({each.attributes.integer(attr.RANK) for each in parts} - {None}) > 1
    for index, part in enumerate(parts):
        # By time and process: the chain of parents runs through the engine's own spans, which are not read.
        process = part.attributes.integer(attr.PID)
        depth = sum(above.end >= part.end and above.attributes.integer(attr.PID) == process for above in parts[:index])
        start, end = (min(max(time - root.start, 0), whole) * 100 / whole for time in (part.start, part.end))
        colour = "failed" if attr.ERROR_TYPE in part.attributes else _COLOURS.get(part.name, "other")
        label, detail = startup_time.label(part), ", ".join(_details(part, has_ranks))
        yield Row(label, detail, min(depth, 4), colour, round(start, 2), round(end - start, 2), part.seconds)


def _details(part: Span, has_ranks: bool) -> Iterator[str]:
    known = part.attributes
    if part.name == span.COMPILE:
        yield shortened(compiles.subject(part))
        if cache := known.text(attr.COMPILE_CACHE):
            yield f"cache {cache}"
    elif shape := known.text(attr.BUCKET_SHAPE):
        yield shortened(shape)
    elif size := known.integer(attr.BATCH_SIZE):
        yield f"batch {size:,}"
    elif part.name == span.IMPORTS and (process := known.integer(attr.PID)):
        yield f"process {process}"
    if has_ranks and (rank := known.integer(attr.RANK)) is not None:
        yield f"rank {rank}"
