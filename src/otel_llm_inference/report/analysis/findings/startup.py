"""How well warm-up fitted the traffic."""

from otel_llm_inference.report.analysis.finding import Finding
from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model.figures.metered import ReachedGap
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.wording import counted, duration, listed, shortened
from otel_llm_inference.schema import attr


def warmup_gaps(recorded: Recorded) -> Finding | None:
    """Stock engines leave a gap above batches that few servers ever see, so only one that was reached counts."""
    if not (gaps := recorded.metered.reached_gaps):
        return None
    worst, flags = gaps[0], Flags(recorded)
    return Finding(
        "warmup-gap",
        "warning",
        f"{_reached(worst)}.",
        [f"Also, {_reached(each)}." for each in gaps[1:6]],
        f"Raise the largest bucket{flags.graphs(worst.family, worst.dimension)}, or run fewer requests at "
        f"once{flags.slots()}. A step beyond the buckets compiles while requests wait, or runs without its graph.",
        len(gaps),
    )


def _reached(gap: ReachedGap) -> str:
    steps = f"{counted(gap.beyond, 'step')} fell in" if gap.beyond else f"{counted(gap.near, 'step')} came near"
    return f"{steps} a gap in warm-up: {shortened(gap.words, 200)}"


def unused_buckets(recorded: Recorded) -> Finding | None:
    counts = recorded.metered.buckets_by_state
    if not counts["unused"] or not recorded.step_count:
        return None
    costs = recorded.metered.unused_buckets
    seconds = sum(each.seconds for each in costs)
    dearest = [f"{each.family} {each.shape} ({duration(each.seconds)})" for each in costs if each.shape != attr.OTHER]
    return Finding(
        "unused-bucket",
        "note",
        f"{counts['unused']:,} of {counted(counts['warmed'], 'warmed bucket')} went unused in "
        f"{counted(recorded.step_count, 'step')}, and cost {duration(seconds)} of start-up.",
        [f"The costliest: {listed(dearest[:3])}."] if dearest else [],
        "If this traffic is typical, take them out of warm-up. Keep the largest of each kind, to pad up to.",
        counts["unused"],
        seconds,
    )
