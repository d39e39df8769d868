"""Metrics' totals over every process and engine, from their points."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from otel_llm_inference.local.telemetry import Point
from otel_llm_inference.schema.registry import Metric

MOST_SERIES = 2000


class Totals:
    def __init__(self, *metrics: Metric) -> None:
        self._latest: dict[str, dict[Hashable, Point]] = {metric.name: {} for metric in metrics}
        self.is_partial = False

    def add(self, point: Point) -> None:
        latest = self._latest.get(point.metric)
        if latest is None or not math.isfinite(point.value):
            return
        # A cumulative series that starts again is another series, to be added to the first.
        start = None if point.is_delta else point.start
        series = frozenset(point.resource.items()), frozenset(point.attributes.items()), start
        known = latest.get(series)
        if known is None and len(latest) >= MOST_SERIES:
            self.is_partial = True
        elif known is not None and point.is_delta:
            latest[series] = replace(point, value=known.value + point.value, count=known.count + point.count)
        elif known is None or point.time >= known.time:
            latest[series] = point

    def series(self, metric: Metric) -> Iterator[Point]:
        return iter(self._latest[metric.name].values())

    def sum(self, metric: Metric) -> float:
        return sum(point.value for point in self.series(metric))

    def samples(self, histogram: Metric) -> int:
        return sum(point.count for point in self.series(histogram))

    def by(self, counter: Metric, attribute: str) -> dict[str, int]:
        totals: defaultdict[str, int] = defaultdict(int)
        for point in self.series(counter):
            totals[point.attributes.text(attribute) or "unknown"] += round(point.value)
        return dict(totals)
