"""Percentiles and throughput. They are exact where every request has its span, and else come from histograms."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.requests import Request
from otel_llm_inference.report.telemetry import Point
from otel_llm_inference.schema import attr, metric
from otel_llm_inference.schema.registry import Metric

PERCENTILES = 50, 95, 99
FINE_BUCKETS = 100


class Kind(NamedTuple):
    name: str
    label: str
    histograms: tuple[Metric, ...]  # the first that there is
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
    ordered, is_whole = sorted(samples(recorded, kind)), len(recorded.requests) >= recorded.request_count
    for histogram in () if is_whole and kind.of_request else kind.histograms:
        points = recorded.totals.series(histogram)
        if points := [each for each in points if any(each.counts) and attr.ERROR_TYPE not in each.attributes]:
            return _from_buckets(points)
    if not ordered:
        return None
    source = "spans" if is_whole else "sampled spans"
    return Distribution(len(ordered), sum(ordered) / len(ordered), lambda percent: percentile(ordered, percent), source)


def _from_buckets(points: Sequence[Point]) -> Distribution:
    buckets: list[tuple[float, float, int]] = []
    for point in points:
        highest = point.highest or max(point.bounds, default=0)
        edges = [min(max(each, point.lowest), highest) for each in (0, *point.bounds, highest)]
        buckets += [each for each in zip(edges[1:], edges, point.counts, strict=False) if each[2]]
    buckets.sort()
    totals = list(accumulate(count for *_, count in buckets))

    def estimate(percent: float) -> float:
        at = bisect_left(totals, rank := totals[-1] * percent / 100)
        upper, lower, count = buckets[at]
        return upper - (upper - lower) * (totals[at] - rank) / count

    source = "fine histogram" if all(len(each.bounds) > FINE_BUCKETS for each in points) else "histogram"
    return Distribution(totals[-1], sum(each.value for each in points) / totals[-1], estimate, source)


def distributions(recorded: Recorded) -> dict[Kind, Distribution]:
    return {kind: found for kind in KINDS.values() if (found := distribution(recorded, kind))}


class Throughput(NamedTuple):
    seconds: float  # from the first request's arrival until the last one's end
    requests_per_second: float
    output_tokens_per_second: float
    input_tokens_per_second: float


def throughput(recorded: Recorded) -> Throughput | None:
    if not (requests := recorded.requests):
        return None
    end = max(each.end for each in requests)
    if len(requests) < recorded.request_count and recorded.steps:  # steps show where untraced requests ran
        seconds = (max(end, recorded.steps[-1].start) - min(requests[0].start, recorded.steps[0].start)) / 1e9
    else:
        seconds = (end - requests[0].start) / 1e9
    if seconds <= 0:
        return None
    failed = max(
        sum(recorded.totals.by(metric.REQUEST_DURATION, attr.ERROR_TYPE).values()),
        sum(bool(each.outcome) for each in requests),
    )
    return Throughput(
        seconds,
        (recorded.request_count - failed) / seconds,
        *(tokens(recorded, each) / seconds for each in ("output", "input")),
    )


def tokens(recorded: Recorded, kind: str) -> int:
    if counted := recorded.totals.by(metric.TOKENS, attr.TOKEN_TYPE):
        return counted.get(kind, 0)
    return sum(getattr(each, f"{kind}_tokens") or 0 for each in recorded.requests if each.phases)


def hit_rate(recorded: Recorded) -> float | None:
    if not (asked := tokens(recorded, "input")):
        return None
    return min(1, tokens(recorded, "cached") / asked)
