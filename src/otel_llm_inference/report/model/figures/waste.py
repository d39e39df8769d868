"""What a run lost to how its engine was set up or called. Counters are exact, and spans add the examples."""

from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.totals import Totals
from otel_llm_inference.schema import attr, metric

_SECONDS = {
    "imbalance": attr.IMBALANCE_SECONDS,
    "blocking_call": attr.BLOCKED_SECONDS,
    "cpu_threads": attr.THREADS_LOST_SECONDS,
}


class Waste:
    """The waste of one recording, by kind."""

    def __init__(self, requests: list[Request], totals: Totals) -> None:
        self._requests, self._totals = [each for each in requests if each.waste], totals

    def traced(self, attribute: str) -> list[Request]:
        """The requests whose spans give an amount for this attribute, the largest first."""
        having = (each for each in self._requests if each.wasted(attribute))
        return sorted(having, key=lambda each: -each.wasted(attribute))

    def seconds(self, kind: str) -> float:
        counted = self._totals.sums_by(metric.WASTE_TIME, attr.WASTE_KIND).get(kind, 0)
        return max(counted, sum(each.wasted(_SECONDS[kind]) for each in self._requests))

    def repeated_tokens(self, uses_cache: bool) -> int:
        series = self._totals.series(metric.REPEATED_TOKENS)
        counted = sum(each.value for each in series if each.attributes.get(attr.USES_CACHE) is uses_cache)
        traced = (each for each in self._requests if each.waste.get(attr.USES_CACHE) is uses_cache)
        return round(max(counted, sum(each.wasted(attr.REPEATED_TOKENS) for each in traced)))
