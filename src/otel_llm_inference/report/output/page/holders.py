"""Who held the KV cache at each moment: each request if they are few, and else by rank."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from otel_llm_inference.report.model.figures.over_time import INTERVALS
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import EngineKey
from otel_llm_inference.report.wording import duration

MAX_TIMES = 1500
MAX_APART = 40  # holders with a band each. Of more, so many of the largest are named at each moment
_RANKS = {"largest holder": 1, "2nd and 3rd": 3, "4th to 10th": 10, "11th to 40th": MAX_APART, "the rest": None}
_Moments = list[list[tuple[int, int]]]


class Shortage(NamedTuple):
    """A preemption for lack of blocks."""

    engine: EngineKey
    time: float

    @property
    def just_before(self) -> float:
        """Requests' records are cut to microseconds, so at the time itself the blocks may have gone."""
        return max(0.0, round(self.time - 5e-6, 6))


class Holdings(NamedTuple):
    """The requests that held blocks, and what each held at the times that are drawn."""

    holders: list[Request]
    times: list[float]
    device: _Moments
    host: _Moments
    shortages: list[Shortage]  # the first of each interval


def read(recorded: Recorded, origin: int, length: float, notes: list[str]) -> Holdings:
    holders = [each for each in recorded.requests if each.timeline_seconds]
    times = _exact_times(holders, origin, length)
    if times is None:
        times = [round(length * index / (MAX_TIMES - 1), 6) for index in range(MAX_TIMES)]
        notes.append(f"Blocks are read at {MAX_TIMES:,} moments, {duration(times[1])} apart, and at preemptions.")
    first: dict[int, Shortage] = {}
    for each in recorded.memory_preemptions:
        time = (each.start - origin) / 1e9
        first.setdefault(int(time / length * INTERVALS), Shortage(each.engine, time))
    times = sorted({*times, *(each.just_before for each in first.values())})
    device, host = (_holdings(holders, name, origin, times) for name in ("timeline_device", "timeline_host"))
    return Holdings(holders, times, device, host, [*first.values()])


def build(recorded: Recorded, held: Holdings, listed: Sequence[Request]) -> dict[str, Any]:
    holders = held.holders
    engines = {each.engine for each in holders}
    engine = next((value for key, value in recorded.engines.items() if engines == {key}), None)
    row_of = {id(each): at for at, each in enumerate(listed)}
    rows, is_ranked = [row_of.get(id(each), -1) for each in holders], len(holders) > MAX_APART
    # An engine that does not say which blocks are shared, such as SGLang, may share any.
    may_share = any(each.shared_blocks_peak != 0 for each in holders)
    tiers = []
    for tier, name, moments in ("device", "KV", held.device), ("host", "CPU", held.host):
        if moments:
            bands = (_by_rank(each) if is_ranked else _by_request(each, len(holders)) for each in moments)
            largest = [[it for blocks, at in each[:MAX_APART] for it in (rows[at], blocks)] for each in moments]
            tiers.append(
                {
                    "name": name,
                    "limit": getattr(engine, f"{tier}_blocks", None),
                    "may_share": may_share,
                    "blocks": [*zip(*bands, strict=True)],
                    "largest": largest if is_ranked else [],
                    "counts": [*map(len, moments)],
                }
            )
    return {
        "times": held.times,
        "tiers": tiers,
        "ranks": list(_RANKS.items()) if is_ranked else [],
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


def _holdings(holders: Sequence[Request], timeline: str, origin: int, times: list[float]) -> _Moments:
    """At each time, the blocks and the place of each that has any, the largest first. Empty if none has that tier."""
    if not any(getattr(each, timeline) for each in holders):
        return []
    moments: _Moments = [[] for _ in times]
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
