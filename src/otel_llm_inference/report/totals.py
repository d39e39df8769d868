"""Metrics' totals over every launch and engine, from their points in any order."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from operator import add

from otel_llm_inference.report.telemetry import Point
from otel_llm_inference.schema import registry
from otel_llm_inference.schema.registry import Metric


class Totals:
    def __init__(self, *metrics: Metric) -> None:
        self._series: dict[str, dict[Hashable, Point]] = {metric.name: {} for metric in metrics}
        self._deltas: set[int] = set()

    def __contains__(self, name: object) -> bool:
        return name in self._series

    def add(self, point: Point) -> None:
        # A cumulative series that starts again is another series, to be added to the first.
        accumulates = registry.METRICS[point.metric].kind in ("counter", "histogram") and not point.is_delta
        key = point.launch, frozenset(point.attributes.items()), point.start if accumulates else None
        series = self._series[point.metric]
        known = series.get(key)
        if point.is_delta:
            if (identity := hash((point.metric, key, point.time))) in self._deltas:
                return
            self._deltas.add(identity)
            if known:
                sums = replace(
                    point,
                    value=known.value + point.value,
                    count=known.count + point.count,
                    highest=max(known.highest, point.highest),
                    lowest=min(known.lowest, point.lowest),
                    counts=tuple(map(add, known.counts, point.counts)) if known.bounds == point.bounds else (),
                )
                point = replace(sums, time=max(point.time, known.time))
        if known is None or point.time >= known.time:
            series[key] = point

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
