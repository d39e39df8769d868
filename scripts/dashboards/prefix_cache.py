"""The KV cache dashboard's row on the prefix cache: what hits, why the rest misses, and would a larger pool help?"""

from colours import GPU, WASTE, named, of_values
from grafana_foundation_sdk.builders import dashboard
from panels import Query, chart, fixed, ranking
from promql import INSTANCE, count_in, equals, label, legend, quantile, rate, select, total

from otel_llm_inference.schema import attr, metric, registry

NO_ANALYSIS = "Not reported"
# KV that came from a prefill node is no cache hit.
_HITS = select(metric.KV_HITS, f'{label(attr.HIT_SOURCE)}!="transfer"')
_PROMPTS = select(metric.TOKENS, equals(attr.TOKEN_TYPE, "input"))
_FIXES = {"today": None, "changes last": "diverged", "sticky routing": "other_engine"}
_IDLE = rate(select(metric.KV_EVICTION_IDLE, part="_bucket"))


def _share_of_prompts(tokens: str, by: str) -> str:
    """Counts and not rates: a rate can miss the first prompts of an engine, and not their hits."""
    part, whole = (count_in("$__rate_interval", each) for each in (tokens, _PROMPTS))
    return f"{total(part, by)} / on () group_left () ({total(whole)} > 0)"


def _projection(factor: str) -> Query:
    """A query for each size keeps the bars in order. An engine with no projection adds no prompts either."""
    hits = select(metric.KV_PROJECTED_HITS, equals(attr.CAPACITY_FACTOR, factor))
    prompts = f"{count_in('$__range', _PROMPTS)} and on (job, {INSTANCE}) last_over_time({hits}[$__range])"
    share = f"{total(count_in('$__range', hits), attr.CAPACITY_FACTOR)} / on () group_left () ({total(prompts)} > 0)"
    return Query(share, legend(attr.CAPACITY_FACTOR))


def _hit_rate(fix: str, cause: str | None = None) -> str:
    """Had the misses of that cause been hits. A cause that has never happened has no series, and so no bar."""
    counters = [_HITS, *([select(metric.KV_MISSES, equals(attr.MISS_CAUSE, cause))] if cause else [])]
    tokens = " + ".join(total(count_in("$__range", each)) for each in counters)
    return f'label_replace(({tokens}) / ({total(count_in("$__range", _PROMPTS))} > 0), "fix", "{fix}", "", "")'


PANELS = [
    dashboard.Row("Prefix cache"),
    chart(
        "Prefix-cache hit rate",
        "Share of the prompt tokens that were cached: in the KV pool (`device`), in the CPU tier (`host`), or by "
        "LMCache or another connector (`external`).",
        "percentunit",
        Query(_share_of_prompts(_HITS, attr.HIT_SOURCE), legend(attr.HIT_SOURCE)),
        colours=named("device", "host", "external"),
        stacked=True,
        empty=NO_ANALYSIS,
    ),
    chart(
        "Misses, by cause",
        "Share of the prompt tokens that were not cached. A larger pool helps only with `evicted`. `diverged` repeats "
        "an earlier prompt after an early difference, and `other_engine` was cached on another rank. `large_block`, "
        "`state_not_kept` and `window_not_kept` are the limits of hybrid and sliding-window models.",
        "percentunit",
        Query(_share_of_prompts(select(metric.KV_MISSES), attr.MISS_CAUSE) + " > 0", legend(attr.MISS_CAUSE)),
        colours=of_values(attr.MISS_CAUSE),
        stacked=True,
        empty=NO_ANALYSIS,
    ),
    ranking(
        "Hit rate with another pool size",
        "The hit rate on the device that this range's prompts would have had, with so many times today's pool.",
        "percentunit",
        [*map(_projection, registry.ATTRIBUTES[attr.CAPACITY_FACTOR].values)],
        GPU,
        NO_ANALYSIS,
    ).max(1),
    ranking(
        "Hit rate with a fix",
        "The hit rate that this range's prompts would have had if what changes in them came last, or if each went to "
        "the rank that had its prefix. A request's span says where it differs, in `request.diverged.token`.",
        "percentunit",
        Query(" or ".join(_hit_rate(fix, cause) for fix, cause in _FIXES.items()), "{{fix}}"),
        GPU,
        NO_ANALYSIS,
    ).max(1),
    chart(
        "Evictions",
        "Cached KV blocks that were given to other tokens.",
        "suffix:blocks/s",
        Query(total(rate(select(metric.KV_EVICTIONS))), "evicted", fixed(WASTE)),
        empty=NO_ANALYSIS,
    ),
    chart(
        "Idle time before eviction",
        "How long an unused prefix stays cached. A conversation whose next turn comes later than this misses.",
        "s",
        *(Query(quantile(at / 100, _IDLE), f"p{at}") for at in (50, 5)),
        colours=named("p50", "p5"),
        empty="No eviction in this range",
    ),
]
