"""Where does requests' time go, and which tenants take it?"""

from colours import GPU, HARM, WASTE, named, of_values
from grafana_foundation_sdk.builders import dashboard, timeseries
from panels import Query, chart, in_words, jaeger_search, ranking, spread, with_service
from promql import INSTANCE, SERVICE, count_in, equals, label, legend, rate, select, total

from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.schema.parts import OWN_WORK, PARTS
from otel_llm_inference.schema.registry import Metric

_TIME = rate(select(metric.REQUEST_TIME))
_HALVES = total(rate(select(metric.PREFILL_HALF_DURATION, part="_count")))
_WHOLE = total(rate(select(metric.REQUEST_DURATION, part="_count")))
# A split request is in both counts if both its nodes are chosen, and only in the first if the prefill node alone is.
_ENDED = f"({_WHOLE} >= {_HALVES} or {_HALVES} or {_WHOLE})"
_LOST = select(metric.REQUEST_TIME, equals(attr.PART, *(part for part in PARTS if part not in OWN_WORK)))
_NO_TENANTS = "Set OTEL_LLM_INFERENCE_TENANT"


def _by_tenant(counter: Metric) -> Query:
    return Query(total(rate(select(counter)), attr.TENANT), legend(attr.TENANT))


def _in_range(counter: Metric) -> list[Query]:
    """No span has the tenant `other`, so that bar has no link."""
    link = jaeger_search("This tenant's requests in Jaeger", span.REQUEST, {attr.TENANT: attr.TENANT})
    named, rest = (
        count_in("$__range", select(counter, f'{label(attr.TENANT)}{test}"{attr.OTHER}"')) for test in ("!=", "=")
    )
    return [
        Query(f"sort_desc({total(named, SERVICE, attr.TENANT)})", with_service(attr.TENANT), link),
        Query(total(rest, attr.TENANT), legend(attr.TENANT), {"displayName": attr.OTHER}),
    ]


def _by_rank(state: str, description: str) -> timeseries.Panel:
    rank, by = label(attr.DATA_PARALLEL_RANK), (INSTANCE, attr.ENGINE_INDEX, attr.DATA_PARALLEL_RANK)
    chosen = select(metric.REQUEST_ACTIVE, equals(attr.REQUEST_STATE, state))
    series = f'label_replace({chosen}, "{rank}", "0", "{rank}", "")'  # rank 0 carries no such label
    query = Query(total(series, *by), "{} engine {} rank {}".format(*map(legend, by)))
    return chart(f"{state.capitalize()} requests, by rank", description, "none", query).decimals(0).span(12)


_BY_PART = chart(
    "A request's time, by part",
    "The mean of the requests that end in each interval. The parts add up to their duration.",
    "s",
    Query(f"{total(_TIME, attr.PART)} / on () group_left () ({_ENDED} > 0) > 0", legend(attr.PART)),
    colours=of_values(attr.PART),
    stacked=True,
).span(16)
_LOST_BY_PART = ranking(
    "Time lost, by part",
    "Summed over the requests that ended in the time range shown. Their own prefill and decode are left out.",
    "s",
    Query(f"sort_desc({total(count_in('$__range', _LOST), attr.PART)} > 0)", legend(attr.PART)),
    WASTE,
    "None",
)

PANELS = [
    dashboard.Row("Where the time goes"),
    in_words(_BY_PART, PARTS),
    in_words(_LOST_BY_PART, PARTS),
    dashboard.Row("Waste"),
    _by_rank("waiting", "Load is uneven if one has a queue while another has none and runs far fewer."),
    _by_rank("running", "Read it beside the waiting requests. A rank appears once it has had a request."),
    ranking(
        "Time wasted, by kind",
        "Summed over the requests that ended in the time range shown: queues while another rank had room, clients' "
        "waits for a blocking call, and more compute threads than cores. `report` gives the evidence and the fix.",
        "s",
        Query(total(count_in("$__range", select(metric.WASTE_TIME)), attr.WASTE_KIND), legend(attr.WASTE_KIND)),
        WASTE,
        "None",
    ).span(12),
    ranking(
        "Tokens repeated for want of a KV cache",
        "By transformers' generate(), in the time range shown. Pass use_cache=True.",
        "short",
        Query(total(count_in("$__range", select(metric.REPEATED_TOKENS)), attr.MODEL), legend(attr.MODEL)),
        WASTE,
        "None",
    ).span(12),
    dashboard.Row("Tenants"),
    ranking(
        "Delay caused to others",
        "Summed over all the requests that waited for this tenant's prefills, slots or blocks. Click for its requests.",
        "s",
        _in_range(metric.TENANT_TIME_CAUSED),
        HARM,
        _NO_TENANTS,
    ),
    ranking(
        "Time lost",
        "What this tenant's requests lost in queues, preemptions, compiles, slowdowns and others' work.",
        "s",
        _in_range(metric.TENANT_TIME_LOST),
        WASTE,
        _NO_TENANTS,
    ),
    ranking(
        "Tokens",
        "Input and output, in the time range shown.",
        "short",
        _in_range(metric.TENANT_TOKENS),
        GPU,
        _NO_TENANTS,
    ),
    chart(
        "Share of an engine's time",
        "Its own prefills, and an equal part of the rest of each step. It is counted when a request ends.",
        "percentunit",
        _by_tenant(metric.TENANT_STEP_TIME),
        stacked=True,
        empty=_NO_TENANTS,
    ).span(12),
    chart(
        "KV blocks held",
        "The mean, counted when a request ends.",
        "none",
        _by_tenant(metric.TENANT_BLOCK_SECONDS),
        stacked=True,
        empty=_NO_TENANTS,
    )
    .decimals(1)
    .span(12),
    dashboard.Row("Disaggregated prefill"),
    spread(
        "Time on a prefill node",
        "A decode node's time to first token leaves this out.",
        "s",
        metric.PREFILL_HALF_DURATION,
    ).span(12),
    chart(
        "Prefills, and those unread",
        "An unread one held its blocks until its lease ran out.",
        "reqps",
        Query(_HALVES, "all"),
        Query(total(rate(select(metric.KV_EXPIRED_LEASES))), "unread"),
        colours=named("all", "unread"),
        empty="No prefill node",
    ).span(12),
]
