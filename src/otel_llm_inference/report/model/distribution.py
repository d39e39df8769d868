"""A distribution of latencies, from samples or from a histogram's buckets, with the bounds of what it can tell."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from otel_llm_inference.report.model.telemetry import Point

FINE_BUCKETS = 100


class Range(NamedTuple):
    """The bounds of a true value. Both are included."""

    low: float
    high: float

    @property
    def is_exact(self) -> bool:
        return self.low == self.high


class Distribution(NamedTuple):
    """The values of one latency over a run, and where they came from."""

    samples: int
    mean: float
    percentile: Callable[[float], float]
    source: str  # spans, sampled spans, fine histogram or histogram
    bounds: Callable[[float], Range]  # of a percentile
    over: Callable[[float], Range]  # how many samples are above a limit
    deviation: float  # the standard deviation, as far as buckets tell it
    exact_samples: Sequence[float] = ()  # in order of arrival, where every request has its span

    @property
    def is_rough(self) -> bool:
        return self.source in ("histogram", "sampled spans")


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Between the two nearest, as `vllm bench serve` does."""
    below = math.floor(place := (len(ordered) - 1) * percent / 100)
    return ordered[below] + (ordered[math.ceil(place)] - ordered[below]) * (place - below)


def unbounded(found: Distribution, requests: int) -> Distribution:
    return found._replace(bounds=lambda _: Range(0, math.inf), over=lambda _: Range(0, requests))


def from_samples(ordered: Sequence[float], source: str) -> Distribution | None:
    if not ordered:
        return None

    def bounds(percent: float) -> Range:
        return Range(value := percentile(ordered, percent), value)

    def over(limit: float) -> Range:
        return Range(count := len(ordered) - bisect_right(ordered, limit), count)

    mean = sum(ordered) / len(ordered)
    deviation = math.sqrt(sum((each - mean) ** 2 for each in ordered) / len(ordered))
    return Distribution(len(ordered), mean, lambda percent: bounds(percent).low, source, bounds, over, deviation)


def from_buckets(points: Sequence[Point]) -> Distribution | None:
    """Samples whose buckets are missing could be anywhere, so nothing is vouched for then."""
    buckets: list[tuple[float, float, int]] = []
    for point in points:
        edges = [min(max(each, point.lowest), point.highest) for each in (0, *point.bounds, point.highest)]
        buckets += [each for each in zip(edges[1:], edges, point.counts, strict=False) if each[2]]
    if not buckets:
        return None
    buckets.sort()
    totals = list(accumulate(count for *_, count in buckets))
    lowers = sorted((lower, count) for _, lower, count in buckets)
    lower_totals, size = list(accumulate(count for _, count in lowers)), totals[-1]

    def bounds(percent: float) -> Range:
        """What `percentile` would give with every sample at the bottom of its bucket, and at the top."""
        below = min(size - 1, math.floor(place := (size - 1) * percent / 100))
        ranks, weight = (below, min(size - 1, below + 1)), min(100, (place - below) * 100)
        return Range(
            percentile([lowers[bisect_right(lower_totals, rank)][0] for rank in ranks], weight),
            percentile([buckets[bisect_right(totals, rank)][0] for rank in ranks], weight),
        )

    def estimate(percent: float) -> float:
        at = bisect_left(totals, rank := min(size, size * percent / 100))
        upper, lower, count = buckets[at]
        low, high = bounds(percent)
        return min(max(upper - (upper - lower) * (totals[at] - rank) / count, low), high)

    def over(limit: float) -> Range:
        reaching = [(lower, count) for upper, lower, count in buckets if upper > limit]
        return Range(sum(count for lower, count in reaching if lower >= limit), sum(count for _, count in reaching))

    used = [each for each in points if any(each.counts)]
    mean = sum(each.value for each in used) / size
    squares = sum(
        count * (((upper + lower) / 2 - mean) ** 2 + (upper - lower) ** 2 / 12) for upper, lower, count in buckets
    )
    source = "fine histogram" if all(len(each.bounds) > FINE_BUCKETS for each in used) else "histogram"
    found = Distribution(size, mean, estimate, source, bounds, over, math.sqrt(squares / size))
    counted = sum(each.count for each in points)
    return found if counted <= size else unbounded(found._replace(source="histogram"), counted)
