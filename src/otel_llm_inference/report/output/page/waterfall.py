"""Each start-up as rows of bars."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from otel_llm_inference.report.model import compiles, startup_time, startup_waits
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.startup_time import Processes, Startup
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import shortened
from otel_llm_inference.schema import attr, span

MAX_STARTUPS = 4
MAX_ROWS = 40
MAX_ALIKE = 5  # more parts of one kind in one process share a row
MAX_BARS = 200
_COLOURS = {span.COMPILE: "compile", span.WARMUP: "warmup", span.WARMUP_PHASE: "warmup", span.MODEL_LOAD: "load"}


class Row(NamedTuple):
    """One line of a waterfall: a part of start-up, or many alike."""

    label: str
    detail: str
    depth: int
    colour: str
    bars: list[tuple[float, float]]  # left and width, in percent
    seconds: float


class Waterfall(NamedTuple):
    """The chart of one start-up."""

    model: str | None
    seconds: float
    error_type: str | None
    rows: list[Row]
    omitted: int


def build(recorded: Recorded) -> list[Waterfall]:
    return [_waterfall(each) for each in recorded.startups[:MAX_STARTUPS]]


def _waterfall(startup: Startup) -> Waterfall:
    root = startup.root
    alike: defaultdict[tuple[str, int | None], list[Span]] = defaultdict(list)
    for part in startup.parts:
        alike[startup_time.label(part), _process(part)].append(part)
    groups = [parts for parts in alike.values() if len(parts) > MAX_ALIKE]
    groups += [[part] for parts in alike.values() if len(parts) <= MAX_ALIKE for part in parts]
    shown = heapq.nlargest(MAX_ROWS, groups, key=compiles.elapsed)
    shown.sort(key=lambda parts: (parts[0].start, -parts[-1].end))
    has_ranks = len({each.attributes.integer(attr.RANK) for each in startup.parts} - {None}) > 1
    processes = Processes(startup.parts)
    rows = [_row(root, parts, shown[:index], has_ranks, processes) for index, parts in enumerate(shown)]
    if seconds := startup.seconds_by_work.get(startup_time.UNEXPLAINED):
        words = startup_time.in_words(startup_time.UNEXPLAINED)
        rows.append(Row("unexplained", words, 0, "unexplained", _bars(root, _gaps(startup)), seconds))
    known = root.attributes
    return Waterfall(known.text(attr.MODEL), root.seconds, known.text(attr.ERROR_TYPE), rows, len(groups) - len(shown))


def _gaps(startup: Startup) -> Iterator[tuple[int, int]]:
    """The times in which no part was under way in any process."""
    reached = startup.root.start
    for part in startup.parts:
        if part.start > reached:
            yield reached, part.start
        reached = max(reached, part.end)
    if reached < startup.root.end:
        yield reached, startup.root.end


def _bars(root: Span, times: Iterable[tuple[int, int]]) -> list[tuple[float, float]]:
    whole, bars = max(1, root.end - root.start), []
    for edges in heapq.nlargest(MAX_BARS, times, key=lambda each: each[1] - each[0]):
        start, end = (min(max(time - root.start, 0), whole) * 100 / whole for time in edges)
        bars.append((round(start, 2), round(end - start, 2)))
    return bars


def _process(part: Span) -> int | None:
    return part.attributes.integer(attr.PID)


def _row(root: Span, parts: list[Span], earlier: list[list[Span]], has_ranks: bool, processes: Processes) -> Row:
    first, bars = parts[0], _bars(root, ((each.start, each.end) for each in parts))
    # By time and process: the chain of parents runs through the engine's own spans, which are not read.
    depth = sum(
        any(_process(each) == _process(first) and each.start <= first.start <= first.end <= each.end for each in above)
        for above in earlier
    )
    details = list(_details(first)) if len(parts) == 1 else [f"{len(parts):,} times"]
    process = processes.name(first) if processes.are_several else None
    if process and (first.name == span.IMPORTS or not process.startswith("process")):
        details.insert(0, process)
    if has_ranks and "rank" not in (process or "") and (rank := first.attributes.integer(attr.RANK)) is not None:
        details.append(f"rank {rank}")
    has_failed = any(attr.ERROR_TYPE in each.attributes for each in parts)
    colour = "failed" if has_failed else _COLOURS.get(first.name, "other")
    return Row(startup_time.label(first), ", ".join(details), min(depth, 4), colour, bars, compiles.elapsed(parts))


def _details(part: Span) -> Iterator[str]:
    known = part.attributes
    if part.name == span.COMPILE:
        yield shortened(compiles.subject(part))
        if cache := known.text(attr.COMPILE_CACHE):
            yield f"cache {cache}"
    elif shape := known.text(attr.BUCKET_SHAPE):
        yield shortened(shape)
    elif size := known.integer(attr.BATCH_SIZE):
        yield f"batch {size:,}"
    elif part.name == span.IMPORTS and (states := startup_time.imports_in_words(part)):
        yield states
    if (found := startup_waits.of_spans([part])) and found[0].seconds >= max(1, part.seconds / 4):
        yield found[0].with_place
