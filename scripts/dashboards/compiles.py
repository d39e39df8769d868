"""Does anything compile after warm-up, and what did warm-up cost?"""

from colours import GPU, HARM, REST, WASTE, named, of_values
from grafana_foundation_sdk.models.common import GraphDrawStyle
from panels import Query, chart, events, figure, fixed, jaeger_search, ranking, with_service
from promql import (
    INSTANCE,
    SERVICE,
    count_in,
    equals,
    in_latest_export,
    label,
    last_in_range,
    legend,
    quantile,
    rate,
    select,
    total,
)

from otel_llm_inference.schema import attr, metric, span

LATE = equals(attr.STAGE, "serving")
NO_BUCKETS = "The engine reports no buckets"
COMPILES_IN_JAEGER = jaeger_search("These compiles in Jaeger", span.COMPILE, {attr.STAGE: attr.STAGE})
_WARMUP_SECONDS = last_in_range(select(metric.WARMUP_DURATION, part="_sum"))
_PHASE = label(attr.PHASE)
# Time outside every phase has no label, and a bar needs a name.
_BY_PHASE = total(
    f'label_replace({_WARMUP_SECONDS}, "{_PHASE}", "rest", "{_PHASE}", "")', SERVICE, INSTANCE, attr.PHASE
)


def _padding_share(padding: str, real: str) -> str:
    return f"{total(padding)} / ({total(padding)} + {total(real)} > 0)"


PANELS = [
    figure(
        "Compiles after warm-up",
        "In the time range shown, on every rank. Each one held up the requests in its step.",
        "none",
        total(count_in("$__range", select(metric.COMPILES, LATE))),
        {1: HARM},
    ),
    figure(
        "Time in those compiles",
        "Added over the compiles, and so over ranks.",
        "s",
        f"{total(count_in('$__range', select(metric.COMPILE_DURATION, LATE, part='_sum')))}"
        f" or 0 * {total(last_in_range(select(metric.COMPILES)))}",
        {0.001: HARM},
    ),
    figure(
        "Compiling now, for",
        "Age of the oldest compile that is holding up serving.",
        "s",
        f"max({select(metric.COMPILE_AGE, LATE)})",
        {0.001: HARM},
    ),
    figure(
        "Functions left uncompiled",
        "Functions that hit Dynamo's recompile limit, and now run new shapes eagerly.",
        "none",
        f"{total(last_in_range(select(metric.EAGER_FALLBACK)))} or 0 * {total(last_in_range(select(metric.COMPILES)))}",
        {1: HARM},
    ),
    figure(
        "Warm-up",
        "Warm-up time of the slowest instance, added over its ranks.",
        "s",
        f"max({total(_WARMUP_SECONDS, INSTANCE)})",
    ),
    figure(
        "Padding",
        "Share of the tokens computed in this range that were only padding.",
        "percentunit",
        _padding_share(
            count_in("$__range", select(metric.PADDING_TOKENS)), count_in("$__range", select(metric.STEP_TOKENS))
        ),
        {0.25: WASTE},
    ),
    events(
        "Compiles after warm-up, by kind",
        "Empty is good. Click a bar for the compiles, with their shapes, causes and requests.",
        Query(
            total(count_in("$__interval", select(metric.COMPILES, LATE)), SERVICE, attr.STAGE, attr.COMPILE_KIND)
            + " > 0",
            with_service(attr.COMPILE_KIND),
            {**fixed(HARM), **COMPILES_IN_JAEGER},
        ),
        empty="None in this range",
    )
    .span(12)
    .height(9),
    chart(
        "Slowest compiles",
        "Each diamond is one compile and opens its trace. A round point is the histogram's bound on the slowest.",
        "s",
        Query(
            quantile(1, count_in("$__interval", select(metric.COMPILE_DURATION, part="_bucket")), attr.STAGE),
            legend(attr.STAGE),
            exemplars=True,
        ),
        colours=named("warmup", "serving"),
        empty="None in this range",
    )
    .draw_style(GraphDrawStyle.POINTS)
    .span(12)
    .height(9),
    ranking(
        "Start-up: warm-up by phase",
        "Added over ranks, for the slowest instance. Click for the start-up trace, which also has imports and load.",
        "s",
        Query(
            f"sort_desc(max by ({SERVICE}, {_PHASE}) ({_BY_PHASE}))",
            with_service(attr.PHASE),
            jaeger_search("Start-ups in Jaeger", span.STARTUP, {}),
        ),
        REST,
        "No warm-up seen",
    ),
    ranking(
        "Compile time since start",
        "By stage and kind, added over threads, ranks and instances, which overlap. Click for the compiles.",
        "s",
        Query(
            "sort_desc({})".format(
                total(
                    last_in_range(select(metric.COMPILE_DURATION, part="_sum")), SERVICE, attr.STAGE, attr.COMPILE_KIND
                )
            ),
            with_service(attr.STAGE, attr.COMPILE_KIND),
            COMPILES_IN_JAEGER,
        ),
        REST,
        "No compile seen",
    ),
    ranking(
        "Bucket coverage",
        "Warmed buckets that serving has used or left unused, and buckets that it needed and warm-up missed.",
        "none",
        Query(
            total(
                last_in_range(select(metric.BUCKETS, equals(attr.BUCKET_STATE, "used", "unused", "missed"))),
                attr.BUCKET_STATE,
            ),
            legend(attr.BUCKET_STATE),
        ),
        GPU,
        NO_BUCKETS,
        colours=named("used", "unused", "missed"),
    ),
    ranking(
        "Buckets to add",
        "Forward calls in this range in buckets that warm-up missed.",
        "none",
        Query(
            "sort_desc(topk(10, {} > 0))".format(
                total(
                    count_in("$__range", select(metric.BUCKET_USES, equals(attr.BUCKET_STATE, "missed"))),
                    attr.BUCKET_FAMILY,
                    attr.BUCKET_SHAPE,
                )
            ),
            legend(attr.BUCKET_FAMILY, attr.BUCKET_SHAPE),
        ),
        HARM,
        "None missed",
    ).span(12),
    ranking(
        "Buckets to drop",
        "Warm-up time of buckets that an instance has not used since it started.",
        "s",
        Query(
            f"sort_desc(topk(10, max by ({label(attr.BUCKET_FAMILY)}, {label(attr.BUCKET_SHAPE)}) ("
            f"{in_latest_export(metric.BUCKET_UNUSED_TIME)}) > 0))",
            legend(attr.BUCKET_FAMILY, attr.BUCKET_SHAPE),
        ),
        WASTE,
        "None unused in a running engine",
    ).span(12),
    chart(
        "Padding waste",
        "Share of the computed tokens that were only padding.",
        "percentunit",
        Query(_padding_share(rate(select(metric.PADDING_TOKENS)), rate(select(metric.STEP_TOKENS))), "padding"),
        colours=named("padding"),
        empty=NO_BUCKETS,
    ).span(12),
    events(
        "Steps without a CUDA graph",
        "Steps that fitted no captured graph. Long prefills run without one by design.",
        Query(total(count_in("$__interval", select(metric.STEPS_WITHOUT_GRAPH))), "steps", fixed(REST)),
        empty="None",
    ).span(12),
    events(
        "Steps at a gap in warm-up",
        "Steps whose decode batch was near the largest bucket, or beyond it, where the scheduler may send more.",
        Query(total(count_in("$__interval", select(metric.GAP_STEPS)), attr.GAP_REACH), legend(attr.GAP_REACH)),
        colours=of_values(attr.GAP_REACH),
        empty="None",
    ).span(24),
]
