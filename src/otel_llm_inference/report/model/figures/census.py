"""How the requests of a run ended, and whether that is known exactly.

Spans speak if every request has one. Otherwise they are a sample, and often a biased one, so the metrics speak.
"""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import Point
from otel_llm_inference.report.model.totals import Totals
from otel_llm_inference.schema import attr, metric, outcomes

OUTCOME_METRIC = metric.REQUEST_LATENCY.name


class Setbacks(NamedTuple):
    """The requests that had one kind of long wait, or a failed transfer."""

    requests: int
    by_long_prompts: int  # of those
    traced: list[Request]


class Census:
    """The number of a run's requests, by how they ended and by the setbacks that they had."""

    def __init__(self, requests: list[Request], by_id: dict[str, Request], totals: Totals) -> None:
        self._requests, self._by_id, self._totals = requests, by_id, totals
        ended, prefills = totals.samples(metric.REQUEST_DURATION), totals.samples(metric.PREFILL_HALF_DURATION)
        # A prefill node counts a request that it hands on apart from those that end there.
        handed_on = sum(each.half == "prefill" and each.outcome in (None, "unread") for each in requests)
        joined = sum(each.half == "both" for each in requests)
        self.is_all_traced = len(requests) - handed_on >= ended and handed_on + joined >= prefills
        self.is_split = prefills > 0  # then the metrics time each half, and not the whole
        self.total = len(requests) if self.is_all_traced else max(len(requests), ended + self.unread, prefills)

    @cached_property
    def errors(self) -> Counter[str]:
        """Spans may be ahead of the metrics' last export."""
        traced = Counter(each.error_type for each in self._requests if each.error_type)
        return traced | Counter(self._totals.by(metric.REQUEST_DURATION, attr.ERROR_TYPE))

    @cached_property
    def unknown(self) -> int:
        """Requests that had no error, but may have been aborted. Early releases did not count that in metrics."""
        failed = sum(self._totals.by(metric.REQUEST_DURATION, attr.ERROR_TYPE).values())
        judged = sum(each.count for each in self.latencies("duration"))
        if self.is_all_traced or judged >= self._totals.samples(metric.REQUEST_DURATION) - failed:
            return 0
        traced = sum(not each.error_type for each in self._requests)
        return max(0, self.total - self.errors.total() - max(judged, traced))

    @cached_property
    def unread(self) -> int:
        counted = 0 if self.is_all_traced else round(self._totals.sum(metric.KV_EXPIRED_LEASES))
        return max(counted, sum(each.outcome == "unread" for each in self._requests))

    @cached_property
    def abandoned(self) -> int:
        return max(self._counted("abandoned"), sum(each.was_abandoned for each in self._requests))

    @property
    def abandoned_seconds(self) -> float:
        traced = [each.seconds for each in self._requests if each.was_abandoned]
        timed = self.latencies("duration", "abandoned") if self.abandoned > len(traced) else []
        return sum(each.value for each in timed) or sum(traced)

    @property
    def untraced(self) -> int:
        return self.total - len(self._requests)

    @cached_property
    def aborted(self) -> int:
        """Those that were abandoned are among them."""
        traced = sum(each.outcome == "aborted" for each in self._requests)
        return max(self._counted("aborted") + self._counted("abandoned"), traced)

    @property
    def succeeded(self) -> int:
        """Those whose end is unknown are among them."""
        return max(0, self.total - self.errors.total() - self.aborted - self.unread)

    def latencies(self, kind: str, outcome: str | None = None) -> list[Point]:
        return [
            each
            for each in self._totals.series(metric.REQUEST_LATENCY)
            if each.attributes.text(attr.LATENCY_KIND) == kind and outcome in (None, each.attributes.text(attr.OUTCOME))
        ]

    def setbacks(self, kind: str) -> Setbacks:
        traced = [each for each in self._requests if each.has_setback(kind)]
        series = () if self.is_all_traced else self._totals.series(metric.REQUEST_SETBACKS)
        points = [each for each in series if each.attributes.text(attr.SETBACK) == kind]
        if (counted := round(sum(each.value for each in points))) and counted >= len(traced):
            blamed = sum(each.value for each in points if each.attributes.get(attr.BY_LONG_PROMPTS) is True)
            return Setbacks(counted, round(blamed), traced)
        return Setbacks(len(traced), sum(self._is_by_long_prompts(each, kind) for each in traced), traced)

    def _is_by_long_prompts(self, request: Request, kind: str) -> bool:
        delays = (
            (each.part, each.seconds, culprit.input_tokens)
            for each in request.delayed_by
            if (culprit := self._by_id.get(each.id))
        )
        return outcomes.is_by_long_prompts(kind, request.parts, request.input_tokens, delays)

    def _counted(self, outcome: str) -> int:
        return 0 if self.is_all_traced else sum(each.count for each in self.latencies("duration", outcome))
