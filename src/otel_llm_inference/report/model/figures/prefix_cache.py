"""The prefix cache's figures: why tokens missed it, and what other sizes of pool would have hit."""

from typing import NamedTuple

from otel_llm_inference.report.model.totals import Totals
from otel_llm_inference.schema import attr, metric, registry


class PrefixCache(NamedTuple):
    """What became of a run's prompt tokens in the prefix cache."""

    input_tokens: int
    hits: dict[str, int]  # tokens, by source
    misses: dict[str, int]  # by cause
    projected_hits: dict[str, int]  # by factor, the smallest first. Empty where that is not known
    evictions: int | None
    mean_idle_seconds: float | None  # of the evicted blocks
    engines: int = 1  # that have a cache of their own, counting each data-parallel rank

    @property
    def hit_rate(self) -> float:
        return sum(self.hits.values()) / self.input_tokens

    def hit_rate_without(self, cause: str) -> float:
        return self.hit_rate + self.misses.get(cause, 0) / self.input_tokens

    def projected(self, factor: str) -> float:
        return self.projected_hits[factor] / self.input_tokens


def of(totals: Totals) -> PrefixCache | None:
    hits, misses = totals.by(metric.KV_HITS, attr.HIT_SOURCE), totals.by(metric.KV_MISSES, attr.MISS_CAUSE)
    if not (asked := sum(hits.values()) + sum(misses.values())):
        return None
    sums, factors = (
        totals.sums_by(metric.KV_PROJECTED_HITS, attr.CAPACITY_FACTOR),
        registry.ATTRIBUTES[attr.CAPACITY_FACTOR].values,
    )
    is_for_all = {each.engine for each in totals.series(metric.KV_PROJECTED_HITS)} >= {
        each.engine for each in totals.series(metric.KV_MISSES)
    }
    curve = {each: round(sums[each]) for each in factors} if is_for_all and sums.keys() >= {*factors} else {}
    evictions = round(totals.sum(metric.KV_EVICTIONS)) if totals.series(metric.KV_EVICTIONS) else None
    timed = totals.samples(metric.KV_EVICTION_IDLE)
    idle = totals.sum(metric.KV_EVICTION_IDLE) / timed if timed else None
    ranks = {
        (each.engine, each.attributes.integer(attr.DATA_PARALLEL_RANK)) for each in totals.series(metric.KV_MISSES)
    }
    return PrefixCache(asked, hits, misses, curve, evictions, idle, len(ranks))
