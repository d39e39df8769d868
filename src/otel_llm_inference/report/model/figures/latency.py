"""Percentiles and throughput. They are exact where every request has its span, and else come from histograms."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from otel_llm_inference.report.model.figures.census import Range
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import Point
from otel_llm_inference.schema import attr, metric
from otel_llm_inference.schema.registry import Metric

PERCENTILES = 50, 95, 99
FINE_BUCKETS = 100


class Kind(NamedTuple):
    name: str
    label: str
    histograms: tuple[Metric, ...]  # the first that there is, for a recording that lacks `request.latency`
    of_request: Callable[[Request], float | None] | None


KINDS = {
    "ttft": Kind("time_to_first_token", "TTFT", (metric.TIME_TO_FIRST_TOKEN,), attrgetter("time_to_first_token")),
    "tpot": Kind(
        "time_per_output_token",
        "TPOT",
        (metric.FINE_TIME_PER_OUTPUT_TOKEN, metric.TIME_PER_OUTPUT_TOKEN),
        attrgetter("time_per_output_token"),
    ),
    "itl": Kind("inter_token_latency", "ITL", (metric.INTER_TOKEN_LATENCY,), None),
    "duration": Kind("duration", "Duration", (metric.REQUEST_DURATION,), attrgetter("seconds")),
}


class Distribution(NamedTuple):
    samples: int
    mean: float
    percentile: Callable[[float], float]
    source: str  # spans, sampled spans, fine histogram or histogram
    bounds: Callable[[float], Range]  # of a percentile
    over: Callable[[float], Range]  # how many samples are above a limit
    deviation: float  # the standard deviation, as far as buckets tell it

    @property
    def is_rough(self) -> bool:
        return self.source in ("histogram", "sampled spans")


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Between the two nearest, as `vllm bench serve` does."""
    below = math.floor(place := (len(ordered) - 1) * percent / 100)
    return ordered[below] + (ordered[math.ceil(place)] - ordered[below]) * (place - below)


def samples(recorded: Recorded, kind: Kind) -> list[float]:
    """Of the requests that succeeded, in order of arrival."""
    values = (kind.of_request(each) for each in recorded.requests if kind.of_request and not each.outcome)
    return [each for each in values if each is not None]


def distribution(recorded: Recorded, kind: Kind) -> Distribution | None:
    census, ordered = recorded.census, sorted(samples(recorded, kind))
    if kind.of_request and census.is_all_traced:
        return _from_samples(ordered, "spans")
    if kind.of_request and not census.unknown:
        found = from_buckets(census.latencies(kind.name, "succeeded"))
    else:
        series = (recorded.totals.series(each) for each in kind.histograms)
        each_found = (from_buckets([it for it in each if attr.ERROR_TYPE not in it.attributes]) for each in series)
        found = next(filter(None, each_found), None)
    if found is None:
        return (sample := _from_samples(ordered, "sampled spans")) and _unbounded(sample, recorded.request_count)
    if census.is_split and kind in (KINDS["ttft"], KINDS["duration"]):  # the prefill node's share is not in it
        return _unbounded(found._replace(source="histogram"), found.samples)
    return found


def _unbounded(found: Distribution, requests: int) -> Distribution:
    return found._replace(bounds=lambda _: Range(0, math.inf), over=lambda _: Range(0, requests))


def _from_samples(ordered: Sequence[float], source: str) -> Distribution | None:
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
    return found if counted <= size else _unbounded(found._replace(source="histogram"), counted)


def distributions(recorded: Recorded) -> dict[Kind, Distribution]:
    return {kind: found for kind in KINDS.values() if (found := distribution(recorded, kind))}


class Throughput(NamedTuple):
    seconds: float  # from the first request's arrival until the last one's end
    requests_per_second: float
    output_tokens_per_second: float
    input_tokens_per_second: float


def _period(recorded: Recorded) -> float:
    """The seconds from the first arrival to the last end."""
    gauges = [*recorded.totals.series(metric.FIRST_ARRIVAL), *recorded.totals.series(metric.LAST_END)]
    # The gauges leave out the requests that a server rejected, so the spans must too.
    times = [time for each in recorded.requests if each.phases or not gauges for time in (each.start, each.end)]
    if not (times and recorded.census.is_all_traced):
        # An early release has no such gauges, but its steps show where untraced requests ran.
        steps = [each.start for each in recorded.steps] if times else []
        times += [round(each.value * 1e9) + recorded.first_clock_steps[each.launch] for each in gauges] or steps
    return (max(times, default=0) - min(times, default=0)) / 1e9


def throughput(recorded: Recorded) -> Throughput | None:
    if (seconds := _period(recorded)) <= 0:
        return None
    amounts = recorded.census.succeeded, tokens(recorded, "output"), tokens(recorded, "input")
    return Throughput(seconds, *(each / seconds for each in amounts))


def tokens(recorded: Recorded, kind: str) -> int:
    if counted := recorded.totals.by(metric.TOKENS, attr.TOKEN_TYPE):
        return counted.get(kind, 0)
    return sum(getattr(each, f"{kind}_tokens") or 0 for each in recorded.requests if each.phases)


def hit_rate(recorded: Recorded) -> float | None:
    if not (asked := tokens(recorded, "input")):
        return None
    return min(1, tokens(recorded, "cached") / asked)
