"""The serving dashboard's panels about answers: speculation, and those that ran away or were corrupted."""

from colours import GPU, of_values
from panels import Query, chart, events, fixed
from promql import count_in, equals, legend, select, total

from otel_llm_inference.schema import attr, metric
from otel_llm_inference.schema.registry import Metric


def _ratio(counter: Metric, attribute: str, above: str, below: str) -> str:
    part, whole = (total(count_in("1m", select(counter, equals(attribute, each)))) for each in (above, below))
    return f"{part} / ({whole} > 0)"


PANELS = [
    chart(
        "Draft acceptance",
        "The share of speculative tokens that were accepted in the last minute. When it falls, decoding slows down "
        "although steps take as long as before.",
        "percentunit",
        Query(_ratio(metric.DRAFT_TOKENS, attr.DRAFT_STATE, "accepted", "drafted"), "accepted", fixed(GPU)),
        empty="No speculation",
    ).span(8),
    chart(
        "Speed-up from speculation",
        "How many times as fast decoding was in the last minute as it would be with no drafts, by the cost model. The "
        "drafter's own time is not counted. Below 1, speculation does not pay at this batch size.",
        "suffix:x",
        Query(_ratio(metric.DECODE_TIME, attr.SPECULATION_MODE, "off", "on"), "at most", fixed(GPU)),
        empty="Not known",
    ).span(8),
    events(
        "Runaway and corrupted answers",
        "Empty is good. A runaway answer never stopped, and ran to the context limit. A corrupted one had NaNs in its "
        "logits, which vLLM counts only with VLLM_COMPUTE_NANS_IN_LOGITS=1.",
        Query(
            f"{total(count_in('$__interval', select(metric.FAULTY_OUTPUTS)), attr.OUTPUT_FAULT)} > 0",
            legend(attr.OUTPUT_FAULT),
        ),
        colours=of_values(attr.OUTPUT_FAULT),
        empty="None in this range",
    ).span(8),
]
