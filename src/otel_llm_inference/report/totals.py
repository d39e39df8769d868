"""Metrics' totals over every launch and engine, from their points in any order."""

from collections import defaultdict
from collections.abc import Hashable

from otel_llm_inference.report.deltas import Deltas
from otel_llm_inference.report.telemetry import Point
from otel_llm_inference.schema import registry
from otel_llm_inference.schema.metric import DROPPED
from otel_llm_inference.schema.registry import Metric


def _progress(point: Point, accumulates: bool) -> tuple[float, ...]:
    """A count only grows, so it tells which point is later even where the clock went back."""
    return (point.count, point.value, point.time) if accumulates else (point.time,)


class Totals:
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
