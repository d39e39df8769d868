"""Adds a series' delta points up to what one cumulative point would have said."""

from dataclasses import replace
from functools import reduce
from operator import add

from otel_llm_inference.report.telemetry import Point

_SLACK_NS = 100_000_000  # the SDK's own instruments each start at a moment of their own


class Deltas:
    def __init__(self) -> None:
        self._ends: dict[int, int] = {}  # by start
        self._points: dict[int, Point] = {}  # only the first, and those that say something

    def add(self, point: Point) -> None:
        """An export that timed out may have arrived all the same. The next starts where it did, and includes it."""
        start = point.start or point.time
        if point.time > self._ends.get(start, -1):
            self._ends[start] = point.time
            if point.value or point.count or not self._points:
                self._points[start] = point

    def total(self) -> Point:
        return replace(reduce(_sum, self._points.values()), start=min(self._ends), time=max(self._ends.values()))

    def gaps(self, since: int) -> int:
        """How many stretches from that time on no point covers."""
        starts = sorted(self._ends)
        ends = [since + _SLACK_NS if since else starts[0], *(self._ends[each] for each in starts)]
        return sum(start > end for start, end in zip(starts, ends, strict=False))


def _sum(first: Point, second: Point) -> Point:
    if first.count != second.count and not (first.count and second.count):  # no samples, so no extremes or buckets
        return first if first.count else second
    return replace(
        first,
        value=first.value + second.value,
        count=first.count + second.count,
        lowest=min(first.lowest, second.lowest),
        highest=max(first.highest, second.highest),
        counts=tuple(map(add, first.counts, second.counts)) if first.bounds == second.bounds else (),
    )
