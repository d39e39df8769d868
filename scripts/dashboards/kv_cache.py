"""Who holds the KV cache?"""

import prefix_cache
from colours import CPU, GPU, HARM, REST, WASTE, named
from grafana_foundation_sdk.builders import common, dashboard
from grafana_foundation_sdk.models.common import SortOrder, TooltipDisplayMode
from grafana_foundation_sdk.models.dashboard import FieldColorModeId
from panels import Query, chart, events, figure, fixed, jaeger_search, line, of_series, ranking, spread
from promql import INSTANCE, count_in, equals, in_latest_export, label, legend, rate, select, total

from otel_llm_inference.schema import attr, metric

DEVICE, HOST = equals(attr.TIER, "device"), equals(attr.TIER, "host")
ACTIVE = equals(attr.KV_STATE, "active")
NAMED, UNNAMED = (f'{label(attr.REQUEST_ID)}{test}"{attr.OTHER}"' for test in ("!=", "="))
STATES = ("reserved", "active", "cached", "free")
NO_HOST_TIER = "Not reported"
_UNSEEN = " Empty if the engine has no CPU tier, or if LMCache or another connector keeps it, which we cannot see."
TRACE = jaeger_search(
    f"Its trace from {of_series(INSTANCE)} in Jaeger, once it has finished",
    None,
    {attr.REQUEST_ID: attr.REQUEST_ID, "service.instance.id": INSTANCE},
)


def _share(tier: str, *states: str) -> str:
    """That of the fullest pool. A share of all pools together would hide a full one among empty ones."""
    used = f"sum without ({label(attr.KV_STATE)}) ({select(metric.KV_USAGE, tier, equals(attr.KV_STATE, *states))})"
    return f"max({used} / ({select(metric.KV_LIMIT, tier)} > 0))"


def _holders(tier: str) -> str:
    return in_latest_export(metric.KV_REQUEST_USAGE, tier, NAMED) + " > 0"


def _held(tier: str) -> str:
    return total(in_latest_export(metric.KV_REQUEST_USAGE, tier))


def _by_request(title: str, description: str, tier: str, *lines: Query, empty: str = "No data"):
    requests = Query(_holders(tier), legend(attr.REQUEST_ID))
    rest = Query(total(select(metric.KV_REQUEST_USAGE, tier, UNNAMED)), attr.OTHER, fixed(REST))
    panel = chart(title, description, "none", requests, rest, *lines, stacked=True, empty=empty)
    # By name, so that a request keeps its colour while others come and go.
    panel.color_scheme(dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC_BY_NAME))
    # Hundreds of ids would drown a legend, so the pointer names the one whose top edge is nearest.
    panel.tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.SINGLE).sort(SortOrder.NONE))
    return panel.legend(common.VizLegendOptions().show_legend(False)).axis_label("blocks").decimals(0)


def _largest_in_range(title: str, blocks: str, tier: str, colour: str, empty: str):
    peaks = f"max_over_time({select(metric.KV_REQUEST_USAGE, tier, NAMED)}[$__range]) > 0"
    description = (
        f"The ten requests that held most {blocks} blocks in the time range shown. Drag across a band of the chart, "
        "and click its request here for the trace."
    )
    query = Query(f"sort_desc(topk(10, {peaks}))", legend(attr.REQUEST_ID), TRACE)
    return ranking(title, description, "none", query, colour, empty)


def _states(title: str, description: str, tier: str, empty: str = "No data"):
    queries = [Query(total(select(metric.KV_USAGE, tier, equals(attr.KV_STATE, state))), state) for state in STATES]
    colours = {**named(*STATES), **({"active": CPU, "cached": "super-light-purple"} if tier == HOST else {})}
    return chart(title, description, "none", *queries, colours=colours, stacked=True, empty=empty).axis_label("blocks")


PANELS = [
    figure(
        "KV pool in use",
        "Share of the device's KV blocks that requests hold or the engine reserves, in the fullest engine.",
        "percentunit",
        _share(DEVICE, "active", "reserved"),
        {0.8: WASTE, 0.9: HARM},
    ),
    figure(
        "CPU pool filled",
        "Share of the CPU tier that holds swapped or offloaded blocks, in the fullest engine." + _UNSEEN,
        "percentunit",
        _share(HOST, "active", "cached"),
    ).no_value(NO_HOST_TIER),
    figure(
        "Running",
        "Requests that the scheduler is running.",
        "none",
        total(select(metric.REQUEST_ACTIVE, equals(attr.REQUEST_STATE, "running"))),
    ),
    figure(
        "Waiting",
        "Requests that are queued, preempted or swapped out.",
        "none",
        total(select(metric.REQUEST_ACTIVE, equals(attr.REQUEST_STATE, "waiting", "swapped"))),
        {1: WASTE},
    ),
    figure(
        "Preemptions in range",
        "Times that a running request lost its blocks, in the time range shown.",
        "none",
        total(count_in("$__range", select(metric.PREEMPTIONS))),
        {1: HARM},
    ),
    figure(
        "Held by finished requests",
        "KV blocks that have outlived their request: leased to a KV connector, or leaked.",
        "none",
        total(select(metric.KV_RETAINED)),
        {1: WASTE},
    ),
    _by_request(
        "KV blocks by request",
        "One band a request, under the pool's dashed limit. A shared block is in each holder's band, "
        "and once in the solid line. Point at a band's top edge for its request.",
        DEVICE,
        Query(total(select(metric.KV_USAGE, DEVICE, ACTIVE)), "in use", line("text")),
        Query(total(select(metric.KV_LIMIT, DEVICE)) + " > 0", "limit", line(HARM, dashed=True)),
    )
    .span(12)
    .height(10),
    ranking(
        "Largest holders now",
        "The ten requests with most KV blocks at the end of the time range. Click one for its trace.",
        "none",
        Query(f"sort_desc(topk(10, {_holders(DEVICE)}))", legend(attr.REQUEST_ID), TRACE),
        GPU,
        "No named request holds blocks",
    )
    .span(6)
    .height(10),
    _largest_in_range("Largest holders in range", "KV", DEVICE, GPU, "No named request held blocks").span(6).height(10),
    chart(
        "Device against CPU tier",
        "Live requests' blocks on the device, and swapped or offloaded to the CPU tier, added over the requests.",
        "none",
        Query(_held(DEVICE), "device"),
        Query(_held(HOST), "CPU tier"),
        colours=named("device", "CPU tier"),
    ).axis_label("blocks"),
    events(
        "Preemptions",
        "Requests that lost their blocks: to be computed again, or swapped to the CPU.",
        Query(
            total(count_in("$__interval", select(metric.PREEMPTIONS)), attr.PREEMPTION_MODE),
            legend(attr.PREEMPTION_MODE),
        ),
        colours=named("recompute", "swap"),
    ),
    chart(
        "Swap traffic",
        "Blocks copied each second between the device and the CPU tier." + _UNSEEN,
        "suffix:blocks/s",
        Query(total(rate(select(metric.KV_IO, equals(attr.DIRECTION, "to_host")))), "to CPU tier"),
        Query(total(rate(select(metric.KV_IO, equals(attr.DIRECTION, "to_device")))), "to device"),
        colours=named("to CPU tier", "to device"),
        empty=NO_HOST_TIER,
    ),
    _states("KV pool", "Every block by state. Cached blocks are free, but still hold a prefix.", DEVICE),
    _states("CPU pool", "Every block of the CPU tier by state." + _UNSEEN, HOST, NO_HOST_TIER),
    chart(
        "Pool memory in use",
        "Bytes in active KV blocks, and in CPU blocks that hold anything, over all ranks.",
        "bytes",
        Query(total(select(metric.KV_MEMORY_USAGE, DEVICE, ACTIVE)), "device"),
        Query(total(select(metric.KV_MEMORY_USAGE, HOST, equals(attr.KV_STATE, "active", "cached"))), "CPU tier"),
        Query(total(select(metric.KV_MEMORY_LIMIT, DEVICE)) + " > 0", "device limit", line(GPU, dashed=True)),
        Query(total(select(metric.KV_MEMORY_LIMIT, HOST)) + " > 0", "CPU tier limit", line(CPU, dashed=True)),
        colours=named("device", "CPU tier"),
    ),
    chart(
        "Fill of KV blocks",
        "Share of the active blocks' token slots that hold a token. If it is low, smaller blocks would waste less.",
        "percentunit",
        Query(f"avg({select(metric.KV_FILL, DEVICE)})", "mean of the engines", fixed(GPU)),
        empty="Not reported",
    ),
    chart(
        "Shared KV blocks",
        "Blocks of a prefix that several live requests hold, counted for each holder.",
        "none",
        Query(total(select(metric.KV_SHARED)), "shared", fixed(GPU)),
    ).axis_label("blocks"),
    chart(
        "Longest hold by a finished request",
        "How long KV blocks have been held past their request's end or a connector's lease. A rising line is a leak.",
        "s",
        Query(f"max({select(metric.KV_RETAINED_AGE)})", "oldest", fixed(WASTE)),
    ),
    _by_request(
        "CPU blocks by request",
        "Each live request's blocks that are swapped or offloaded to the CPU." + _UNSEEN,
        HOST,
        empty=NO_HOST_TIER,
    ),
    _largest_in_range("Largest CPU holders in range", "CPU", HOST, CPU, "None reported"),
    spread(
        "Peak KV blocks of a request",
        "The most blocks that each request held, as it finishes. A diamond opens that request's trace.",
        "none",
        metric.KV_REQUEST_PEAK,
        DEVICE,
    ),
    *prefix_cache.PANELS,
]
