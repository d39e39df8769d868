"""Who held the KV cache at each moment: each request if they are few, and else by rank."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.wording import duration

MAX_TIMES = 1500
MAX_APART = 40
MAX_NAMED = 5  # at one moment
_TIERS = {"device": "GPU", "host": "CPU"}
_RANKS = {"largest holder": 1, "2nd and 3rd": 3, "4th to 10th": 10, "11th to 30th": 30, "the rest": None}


def build(
    recorded: Recorded, listed: Sequence[Request], origin: int, length: float, notes: list[str]
) -> dict[str, Any]:
    holders = [each for each in recorded.requests if each.timeline_seconds]
    times = _exact_times(holders, origin, length)
    if times is None:
        times = [round(length * index / (MAX_TIMES - 1), 6) for index in range(MAX_TIMES)]
        notes.append(f"Blocks are read at {MAX_TIMES:,} moments, {duration(times[1])} apart.")
    if any(each.shared_blocks_peak for each in holders):
        notes.append("A shared block counts for each holder, so their stack can pass the size of the pool.")
    engines = {each.engine for each in holders}
    engine = next((value for key, value in recorded.engines.items() if engines == {key}), None)
    row_of = {id(each): at for at, each in enumerate(listed)}
    rows, is_ranked = [row_of.get(id(each), -1) for each in holders], len(holders) > MAX_APART
    tiers = []
    for tier, name in _TIERS.items():
        if any(getattr(each, f"timeline_{tier}") for each in holders):
            moments = _holdings(holders, f"timeline_{tier}", origin, times)
            bands = zip(
                *(_by_rank(each) if is_ranked else _by_request(each, len(holders)) for each in moments), strict=True
            )
            largest = [[(rows[at], blocks) for blocks, at in each[:MAX_NAMED]] for each in moments]
            tiers.append(
                {"name": name, "limit": getattr(engine, f"{tier}_blocks", None), "blocks": [*bands], "largest": largest}
            )
    return {
        "times": times,
        "tiers": tiers,
        "ranks": list(_RANKS) if is_ranked else [],
        "holders": [] if is_ranked else rows,
    }


def _exact_times(holders: list[Request], origin: int, length: float) -> list[float] | None:
    """Every moment at which a holding changed, unless there are too many."""
    times = {0.0, length}
    for request in holders:
        start = (request.start - origin) / 1e9
        times.update(math.ceil((start + offset) * 1e4) / 1e4 for offset in (*request.timeline_seconds, request.seconds))
        if len(times) > MAX_TIMES:
            return None
    return sorted(times)


def _holdings(
    holders: Sequence[Request], timeline: str, origin: int, times: list[float]
) -> list[list[tuple[int, int]]]:
    """At each time, the blocks and the place of each that has any, the largest first."""
    moments: list[list[tuple[int, int]]] = [[] for _ in times]
    for place, request in enumerate(holders):
        start = (request.start - origin) / 1e9 - 1e-9
        offsets, held = request.timeline_seconds, getattr(request, timeline)
        for at in range(bisect_left(times, start), bisect_left(times, start + request.seconds)):
            if 0 < (point := bisect_right(offsets, times[at] - start)) <= len(held) and held[point - 1]:
                moments[at].append((held[point - 1], place))
    return [sorted(each, reverse=True) for each in moments]


def _by_rank(moment: Sequence[tuple[int, int]]) -> Iterator[int]:
    return (sum(blocks for blocks, _ in moment[first:end]) for first, end in pairwise([0, *_RANKS.values()]))


def _by_request(moment: Sequence[tuple[int, int]], count: int) -> Iterator[int]:
    held = {place: blocks for blocks, place in moment}
    return (held.get(place, 0) for place in range(count))
