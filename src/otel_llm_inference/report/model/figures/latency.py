"""Percentiles, and the requests within a limit. They are exact where every request has its span."""

import heapq
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import NamedTuple

from otel_llm_inference.report.model.distribution import Distribution, Range, from_buckets, from_samples, unbounded
from otel_llm_inference.report.model.figures.census import Census
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.totals import Totals
from otel_llm_inference.schema import attr, metric
from otel_llm_inference.schema.outcomes import is_clients_fault
from otel_llm_inference.schema.registry import Metric

PERCENTILES = 50, 95, 99


class Kind(NamedTuple):
    """One of the latencies, and how to read it from a request or from histograms."""

    name: str
    label: str
    histograms: tuple[Metric, ...]  # the first that there is, for a recording that lacks `request.latency`
    of_request: Callable[[Request], float | None] | None

    def is_over(self, request: Request, limit: float) -> bool:
        return self.of_request is not None and (self.of_request(request) or 0) > limit

    def endured(self, request: Request) -> float | None:
        """As `of_request`, but a request that ended with no token waited for its first all its life."""
        found = self.of_request(request) if self.of_request else None
        is_unanswered = found is None and self.name == "time_to_first_token" and request.outcome
        return request.seconds if is_unanswered and not request.output_tokens else found

    def slowest(self, requests: Iterable[Request], count: int) -> list[Request]:
        """Of those that have this latency, the slowest first."""
        having = (each for each in requests if self.endured(each) is not None)
        return heapq.nlargest(count, having, key=lambda each: self.endured(each) or 0)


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


def count_within(requests: Iterable[Request], limits: Mapping[Kind, float]) -> int:
    return sum(not any(kind.is_over(each, limit) for kind, limit in limits.items()) for each in requests)


class Latency:
    """A run's latencies: from spans if every request has one, and else from histograms."""

    def __init__(self, requests: list[Request], census: Census, totals: Totals) -> None:
        self._requests, self._census, self._totals = requests, census, totals
        self._distributions: dict[Kind, Distribution | None] = {}

    def distributions(self) -> dict[Kind, Distribution]:
        return {kind: found for kind in KINDS.values() if (found := self.distribution(kind))}

    def distribution(self, kind: Kind) -> Distribution | None:
        """Of the requests that succeeded."""
        if kind not in self._distributions:
            self._distributions[kind] = self._choose(kind)
        return self._distributions[kind]

    def _choose(self, kind: Kind) -> Distribution | None:
        values = (kind.of_request(each) for each in self._requests if kind.of_request and not each.outcome)
        census, samples = self._census, [each for each in values if each is not None]
        if kind.of_request and census.is_all_traced:
            return (found := from_samples(sorted(samples), "spans")) and found._replace(exact_samples=samples)
        if (found := self._from_histograms(kind)) is None:
            return (found := from_samples(sorted(samples), "sampled spans")) and unbounded(found, census.total)
        if census.is_split and kind in (KINDS["ttft"], KINDS["duration"]):  # the prefill node's share is not in it
            return unbounded(found._replace(source="histogram"), found.samples)
        return found

    def _from_histograms(self, kind: Kind) -> Distribution | None:
        if kind.of_request and not self._census.unknown:
            return from_buckets(self._census.latencies(kind.name, "succeeded"))
        series = (self._totals.series(each) for each in kind.histograms)
        each_found = (from_buckets([it for it in each if attr.ERROR_TYPE not in it.attributes]) for each in series)
        return next(filter(None, each_found), None)

    def unserved(self, kind: Kind, limit: float) -> Range:
        """The number of requests that count as slower than any that was served."""
        census = self._census
        known = sum(count for error, count in census.errors.items() if not is_clients_fault(error))
        known += census.abandoned + census.unread
        if census.is_all_traced or census.unknown:
            aborted = (each for each in self._requests if each.outcome == "aborted" and not each.was_abandoned)
            late = sum(kind.is_over(each, limit) for each in aborted)
            return Range(known + late, known + late + census.unknown)
        found = from_buckets(census.latencies(kind.name, "aborted"))
        low, high = found.over(limit) if found else (0, 0)
        return Range(known + low, known + high)

    def within(self, limits: Mapping[Kind, float]) -> Range:
        """The number of requests that succeeded within all of these limits."""
        census = self._census
        served = (each for each in self._requests if not each.outcome)
        traced = count_within(served, limits)
        if census.is_all_traced or census.unknown:
            return Range(traced, traced + census.unknown)
        # Each histogram says how many broke its limit, but not whether they are the same that broke another's.
        over = [
            found.over(limit)
            for kind, limit in limits.items()
            if kind.of_request and (found := self.distribution(kind))
        ]
        low = max(traced, census.succeeded - sum(each.high for each in over))
        return Range(low, max(low, census.succeeded - max((each.low for each in over), default=0)))
