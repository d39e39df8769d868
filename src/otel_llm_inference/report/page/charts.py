"""The data of the charts over time, cut down to what a screen can show. Times are seconds from the first."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from otel_llm_inference.log import printable
from otel_llm_inference.report.recorded import Recorded, Step
from otel_llm_inference.report.requests import Request
from otel_llm_inference.report.telemetry import Span
from otel_llm_inference.report.wording import counted, duration, shortened
from otel_llm_inference.schema import attr, span

MOST_TIMES = 1500
MOST_NAMED = 40
MOST_MARKS = 200
_TIERS = {"device": "GPU", "host": "CPU"}


def build(recorded: Recorded) -> dict[str, Any] | None:
    holders = [each for each in recorded.requests if each.timeline_seconds]
    if not holders and not recorded.steps:
        return None
    events = {
        "compile": recorded.compiles_in("serving"),
        "stall": recorded.stalls,
        "slowdown": [
            each for each in recorded.spans(span.SLOWDOWN) if each.attributes.text(attr.SLOWDOWN_CAUSE) != "compile"
        ],
        "preemption": recorded.spans(span.PREEMPTION),
    }
    lasting = [(each.start, each.seconds) for each in holders] + [(each.start, each.seconds) for each in recorded.steps]
    lasting += [(each.start, each.seconds) for spans in events.values() for each in spans]
    origin = min(start for start, _ in lasting)
    length = max(1e-3, *((start - origin) / 1e9 + seconds for start, seconds in lasting))
    notes: list[str] = []
    return {
        "length": length,
        **_cache(recorded, holders, origin, length, notes),
        "steps": _steps(recorded, origin, length, notes),
        "marks": [mark for kind, spans in events.items() for mark in _marks(kind, spans, origin, length, notes)],
        "notes": notes,
    }


def _cache(recorded: Recorded, holders: list[Request], origin: int, length: float, notes: list[str]) -> dict[str, Any]:
    times = _exact_times(holders, origin, length)
    if times is None:
        times = [round(length * index / (MOST_TIMES - 1), 6) for index in range(MOST_TIMES)]
        notes.append(f"Blocks are read at {MOST_TIMES:,} moments, {duration(times[1])} apart.")
    largest = heapq.nlargest(MOST_NAMED, range(len(holders)), key=lambda index: holders[index].block_seconds or 0)
    named = sorted(largest)
    groups = [[holders[index]] for index in named]
    names = [printable(shortened(holders[index].id, 48)) for index in named]
    has_rest = len(holders) > len(named)
    if has_rest:
        apart = set(named)
        groups.insert(0, [each for index, each in enumerate(holders) if index not in apart])
        names.insert(0, counted(len(groups[0]), "other request"))
        notes.append(
            f"The {len(named)} requests with the most block-seconds have a colour; the rest are summed in grey."
        )
    if any(each.shares_blocks for each in holders):
        notes.append("A shared block counts for each holder, so the stack can pass the size of the pool.")
    if holders and len(recorded.requests) < recorded.request_count:
        notes.append(f"Only {len(recorded.requests):,} of {recorded.request_count:,} requests were traced.")
    engines = {each.engine for each in holders}
    if len(engines) > 1:
        notes.append(f"The charts show {len(engines)} engines together.")
    engine = next((value for key, value in recorded.engines.items() if engines == {key}), None)
    tiers = [
        {
            "name": name,
            "limit": getattr(engine, f"{tier}_blocks", None),
            "blocks": [_held(group, f"timeline_{tier}", origin, times) for group in groups],
        }
        for tier, name in _TIERS.items()
        if any(getattr(each, f"timeline_{tier}") for each in holders)
    ]
    return {"times": times, "names": names, "hasRest": has_rest, "tiers": tiers}


def _exact_times(holders: list[Request], origin: int, length: float) -> list[float] | None:
    """Every moment at which a holding changed, unless there are too many."""
    times = {0.0, length}
    for request in holders:
        start = (request.start - origin) / 1e9
        times.update(math.ceil((start + offset) * 1e4) / 1e4 for offset in (*request.timeline_seconds, request.seconds))
        if len(times) > MOST_TIMES:
            return None
    return sorted(times)


def _held(requests: Iterable[Request], timeline: str, origin: int, times: list[float]) -> list[int]:
    """The blocks that these requests hold together at each of the times."""
    changes = [0] * (len(times) + 1)
    for request in requests:
        start, before = (request.start - origin) / 1e9 - 1e-9, 0
        for offset, blocks in zip(request.timeline_seconds, getattr(request, timeline), strict=False):
            if blocks != before:
                changes[bisect_left(times, start + offset)] += blocks - before
                before = blocks
        changes[bisect_left(times, start + request.seconds)] -= before
    return list(accumulate(changes[:-1]))


def _steps(recorded: Recorded, origin: int, length: float, notes: list[str]) -> list[list[Any]]:
    steps = recorded.steps
    if len(steps) < recorded.step_count:
        notes.append(
            f"{len(steps):,} of {recorded.step_count:,} steps were traced: a sample, and those that stood out."
        )
    if len(steps) > MOST_TIMES:
        slowest: dict[tuple[int, str], Step] = {}
        for step in sorted(steps, key=lambda each: each.seconds):
            slowest[int((step.start - origin) / 1e9 / length * MOST_TIMES / 2), step.kind] = step
        steps = sorted(slowest.values(), key=lambda each: each.start)
        notes.append(f"The slowest step of each kind in every {duration(2 * length / MOST_TIMES)} is drawn.")
    return [
        [
            round((each.start - origin) / 1e9, 6),
            round(max(each.seconds, 1e-6), 6),
            each.kind,
            each.number,
            each.batch_size,
        ]
        for each in steps
    ]


def _marks(kind: str, spans: list[Span], origin: int, length: float, notes: list[str]) -> Iterator[dict[str, Any]]:
    if len(spans) > MOST_MARKS:
        by_length = sorted(spans, key=lambda each: each.seconds)
        kept = {int((each.start - origin) / 1e9 / length * MOST_MARKS): each for each in by_length}
        notes.append(f"{len(kept):,} of {len(spans):,} {kind}s are marked, spread over the run.")
        spans = list(kept.values())
    for each in spans:
        if kind == "preemption":
            label = f"{shortened(each.attributes.text(attr.REQUEST_ID) or 'a request', 48)} preempted"
        elif kind == "slowdown":
            lost, cause = each.attributes.number(attr.LOST_SECONDS) or 0, each.attributes.text(attr.SLOWDOWN_CAUSE)
            label = f"Slowdown, {duration(lost)} lost: {shortened(cause or 'unknown')}"
        else:
            label = f"{'Late compile' if kind == 'compile' else 'Stall'}, {duration(each.seconds)}"
        start = (each.start - origin) / 1e9
        yield {"kind": kind, "start": round(start, 6), "end": round(start + each.seconds, 6), "label": printable(label)}
