"""Are requests served well, and can these figures be trusted?"""

import outputs
from colours import GPU, HARM, WASTE, named, of_values
from grafana_foundation_sdk.models.common import GraphDrawStyle
from panels import Query, chart, events, figure, fixed, jaeger_search, of_series, ranking, spread, with_service
from promql import INSTANCE, SERVICE, count_in, equals, label, last_in_range, legend, quantile, rate, select, total

from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.schema.registry import Metric

_FINISHED = select(metric.REQUEST_DURATION, part="_count")
_FAILED = select(metric.REQUEST_DURATION, f'{label(attr.ERROR_TYPE)}!=""', part="_count")
_LOOP = rate(select(metric.ENGINE_TIME))
_BROKEN_HOOKS = select(metric.HOOK_STATUS, equals(attr.HOOK_STATE, "missing", "failed", "stopped"), has_model=False)


def _p95_in_range(histogram: Metric) -> str:
    return quantile(0.95, count_in("$__range", select(histogram, part="_bucket")))


def _incidents(counter: Metric, name: str, operation: str, colour: str) -> Query:
    link = jaeger_search(f"The {name} of {of_series(INSTANCE)} in Jaeger", operation, {"service.instance.id": INSTANCE})
    counts = total(count_in("$__interval", select(counter)), SERVICE, INSTANCE)
    return Query(f"{counts} > 0", f"{name}: {legend(INSTANCE)}", {**fixed(colour), **link})


PANELS = [
    figure(
        "Time to first token, p95",
        "Over the time range shown, estimated from the histogram, which ends at 10 s.",
        "s",
        _p95_in_range(metric.TIME_TO_FIRST_TOKEN),
    ),
    figure(
        "Time per token, p95",
        "Over the time range shown, to within 1 ms up to 20 ms.",
        "s",
        _p95_in_range(metric.FINE_TIME_PER_OUTPUT_TOKEN),
    ),
    figure(
        "Output now",
        "Tokens generated each second.",
        "suffix:tokens/s",
        total(rate(select(metric.TOKENS, equals(attr.TOKEN_TYPE, "output")))),
    ).decimals(0),
    figure(
        "Failed requests",
        "Requests that ended in an error, in the time range shown.",
        "none",
        f"{total(count_in('$__range', _FAILED))} or 0 * {total(count_in('$__range', _FINISHED))}",
        {1: HARM},
    ).span(3),
    figure(
        "Crashes",
        "Times that an engine died at work, in the time range shown.",
        "none",
        total(count_in("$__range", select(metric.CRASHES))),
        {1: HARM},
    ).span(3),
    figure(
        "Stuck for",
        "How long an engine or its API server has made no progress, outside compiles. Its `llm_inference.stall` span "
        "says where.",
        "s",
        f"max({select(metric.STALL_AGE)})",
        {0.001: HARM},
    ).span(3),
    figure(
        "Broken hooks",
        "Hooks that are missing, failed or stopped. Above 0, some figures are absent.",
        "none",
        f"{total(_BROKEN_HOOKS)} or 0 * {total(select(metric.HOOK_STATUS, has_model=False))}",
        {1: HARM},
    ).span(3),
    spread(
        "Time to first token",
        "From arrival, so with the queue, less any time on a prefill node. A diamond opens that request's trace.",
        "s",
        metric.TIME_TO_FIRST_TOKEN,
    ),
    spread(
        "Time per output token",
        "Each finished request's mean. A diamond opens that request's trace.",
        "s",
        metric.FINE_TIME_PER_OUTPUT_TOKEN,
    ),
    chart(
        "Queue",
        "Requests in the scheduler, by state.",
        "none",
        Query(total(select(metric.REQUEST_ACTIVE), attr.REQUEST_STATE), legend(attr.REQUEST_STATE)),
        colours=named("running", "waiting", "swapped"),
        stacked=True,
    ).decimals(0),
    chart(
        "Throughput",
        "Tokens computed each second. Prefill includes what is computed again after a preemption.",
        "suffix:tokens/s",
        Query(total(rate(select(metric.STEP_TOKENS)), attr.PHASE), legend(attr.PHASE)),
        colours=named("prefill", "decode"),
        stacked=True,
    ),
    spread(
        "Step time", "Until the step's result arrived. A diamond opens that step's trace.", "s", metric.STEP_DURATION
    ),
    chart(
        "Batch size",
        "Mean number of requests in a step.",
        "none",
        Query(
            f"{total(rate(select(metric.STEP_REQUESTS, part='_sum')))}"
            f" / ({total(rate(select(metric.STEP_REQUESTS, part='_count')))} > 0)",
            "requests",
            fixed(GPU),
        ),
    ),
    spread(
        "Gap between tokens",
        "Every gap counts, so a pause that a request's mean hides shows here.",
        "s",
        metric.INTER_TOKEN_LATENCY,
    ),
    spread("Request duration", "From arrival to the end. A diamond opens that trace.", "s", metric.REQUEST_DURATION),
    chart(
        "Finished requests",
        "Requests that end each second, and those of them that failed.",
        "reqps",
        Query(total(rate(_FINISHED)), "all", fixed(GPU)),
        Query(total(rate(_FAILED)), "failed"),
        colours=named("failed"),
    ),
    chart(
        "Device or host?",
        "The engine loop's time. If its busy time is mostly `device_wait`, the device sets the pace of steps. A worker "
        "that waits for its own step inside its call shows as `launching`.",
        "percentunit",
        Query(f"{total(_LOOP, attr.ACTIVITY)} / on () group_left () ({total(_LOOP)} > 0)", legend(attr.ACTIVITY)),
        colours=of_values(attr.ACTIVITY),
        stacked=True,
    ).span(12),
    chart(
        "Device time of a step, by rank",
        "The mean of a sample, from CUDA events. It needs OTEL_LLM_INFERENCE_DEVICE_TIMING=true.",
        "s",
        Query(
            f"{total(rate(select(metric.STEP_DEVICE_TIME, part='_sum')), attr.RANK)}"
            f" / ({total(rate(select(metric.STEP_DEVICE_TIME, part='_count')), attr.RANK)} > 0)",
            f"rank {legend(attr.RANK)}",
        ),
    ).span(12),
    chart(
        "API server's work",
        "Seconds spent each second. Requests are tokenized side by side, so this can pass 100%.",
        "percentunit",
        Query(total(rate(select(metric.SERVER_TIME)), attr.SERVER_ACTIVITY), legend(attr.SERVER_ACTIVITY)),
        colours=of_values(attr.SERVER_ACTIVITY),
        stacked=True,
    ).span(12),
    chart(
        "API server's event loop lag",
        "Share of the time for which the loop was held up, in the server where it is highest. No request is read then.",
        "percentunit",
        Query(f"max({rate(select(metric.LOOP_LAG, part='_sum'))})", "lag", fixed(WASTE)),
    ).span(12),
    chart(
        "Time in steps, by rank",
        "Share of each second that a rank's host spends in steps, in the engine where it is highest.",
        "percentunit",
        Query(f"max by ({label(attr.RANK)}) ({rate(select(metric.STEP_RANK_TIME))})", f"rank {legend(attr.RANK)}"),
    ).span(12),
    chart(
        "Time lost in slowdowns",
        "Steps and pauses beyond what their work explains, by cause, when each ends. Click a bar for the span, with "
        "the evidence and the requests that it held up.",
        "s",
        Query(
            f"{total(count_in('$__interval', select(metric.SLOWDOWN_TIME)), SERVICE, attr.SLOWDOWN_CAUSE)} > 0",
            with_service(attr.SLOWDOWN_CAUSE),
            jaeger_search(
                f"Slowdowns by {of_series(attr.SLOWDOWN_CAUSE)} in Jaeger",
                span.SLOWDOWN,
                {attr.SLOWDOWN_CAUSE: attr.SLOWDOWN_CAUSE},
            ),
        ),
        colours=of_values(attr.SLOWDOWN_CAUSE),
        stacked=True,
        empty="None in this range",
    )
    .draw_style(GraphDrawStyle.BARS)
    .max_data_points(120)
    .span(12),
    *outputs.PANELS,
    events(
        "Stalls and crashes",
        "Empty is good. Click a bar for the span, with the step, its requests and the black box's path.",
        _incidents(metric.STALLS, "stalls", span.STALL, WASTE),
        _incidents(metric.CRASHES, "crashes", span.CRASH, HARM),
        empty="None in this range",
    ),
    ranking(
        "Our health: hooks that are not active",
        "What each of these would report is absent. The engine's log says why.",
        "none",
        Query(
            total(last_in_range(_BROKEN_HOOKS), attr.HOOK_NAME, attr.HOOK_STATE),
            legend(attr.HOOK_NAME, attr.HOOK_STATE),
        ),
        HARM,
        "None",
    ),
    events(
        "Our health: telemetry dropped",
        "Events and spans that were lost or left out, by reason. `rate_cap` loses spans only, never counts.",
        Query(
            total(count_in("$__interval", select(metric.DROPPED, has_model=False)), attr.DROP_REASON),
            legend(attr.DROP_REASON),
            fixed(WASTE),
        ),
    ),
]
