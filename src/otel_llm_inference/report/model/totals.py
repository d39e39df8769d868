"""Metrics' totals over every launch and engine, from their points in any order."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import reduce
from operator import add

from otel_llm_inference.report.model.telemetry import Point
from otel_llm_inference.schema import registry
from otel_llm_inference.schema.metric import DROPPED
from otel_llm_inference.schema.registry import Metric

_SLACK_NS = 100_000_000  # the SDK's own instruments each start at a moment of their own


def _progress(point: Point, accumulates: bool) -> tuple[float, ...]:
    """A count only grows, so it tells which point is later even where the clock went back."""
    return (point.count, point.value, point.time) if accumulates else (point.time,)


class Totals:
    """The last value of each series of the given metrics and the tenants', be it exported as deltas or totals."""

    def __init__(self, *metrics: Metric) -> None:
        self._series: dict[str, dict[Hashable, Point]] = {metric.name: {} for metric in metrics}
        self._deltas: dict[str, dict[Hashable, Deltas]] = {metric.name: {} for metric in metrics}
        self._began: dict[int, int] = {}  # by launch

    def __contains__(self, name: object) -> bool:
        return name in self._series

    def add(self, point: Point) -> None:
        key: Hashable = point.launch, frozenset(point.attributes.items())
        if point.is_delta:
            self._deltas[point.metric].setdefault(key, Deltas()).add(point)
            return
        if point.start and registry.METRICS[point.metric].kind == "up-down counter":
            self._began[point.launch] = min(point.start, self._began.get(point.launch, point.start))
        # A cumulative series that starts again is another series, to be added to the first.
        accumulates = registry.METRICS[point.metric].kind in ("counter", "histogram")
        key, series = (key, point.start if accumulates else None), self._series[point.metric]
        if (known := series.get(key)) is None or _progress(point, accumulates) >= _progress(known, accumulates):
            series[key] = point

    def finish(self) -> None:
        for name, by_key in self._deltas.items():
            self._series[name].update({key: deltas.total() for key, deltas in by_key.items()})

    def missing_exports(self) -> int:
        """How many stretches of deltas are absent. Each export has `dropped`; up-down counters date the first."""
        gaps: dict[int, int] = {}
        for key, deltas in self._deltas[DROPPED.name].items():
            launch = self._series[DROPPED.name][key].launch
            gaps[launch] = min(count := deltas.gaps(self._began.get(launch, 0)), gaps.get(launch, count))
        return sum(gaps.values())

    def series(self, metric: Metric) -> list[Point]:
        """The last point of every series that there ever was."""
        return list(self._series[metric.name].values())

    def at_the_end(self, gauge: Metric) -> list[Point]:
        """The series in each launch's last export."""
        last: defaultdict[int, int] = defaultdict(int)
        for point in self.series(gauge):
            last[point.launch] = max(last[point.launch], point.time)
        return [point for point in self.series(gauge) if point.time == last[point.launch]]

    def sum(self, metric: Metric) -> float:
        return sum(point.value for point in self.series(metric))

    def samples(self, histogram: Metric) -> int:
        return sum(point.count for point in self.series(histogram))

    def sums_by(self, counter: Metric, attribute: str) -> dict[str, float]:
        totals: defaultdict[str, float] = defaultdict(float)
        for point in self.series(counter):
            totals[point.attributes.text(attribute) or ""] += point.value
        return dict(totals)

    def by(self, metric: Metric, attribute: str) -> dict[str, int]:
        """A counter's value, or a histogram's samples, for each value of the attribute that has any."""
        totals: defaultdict[str, int] = defaultdict(int)
        for point in self.series(metric):
            amount = point.count if metric.kind == "histogram" else round(point.value)
            if amount and (label := point.attributes.text(attribute)):
                totals[label] += amount
        return dict(totals)


class Deltas:
    """The delta points of one series, which add up to what one cumulative point would have said."""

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
