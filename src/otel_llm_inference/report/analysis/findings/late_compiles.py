"""Compiles after warm-up: who waited, which sizes were missed, and what led there."""

import re
import statistics
from collections.abc import Iterator, Sequence

from otel_llm_inference.report.analysis.finding import MAX_LISTED, Finding
from otel_llm_inference.report.analysis.findings import compile_causes
from otel_llm_inference.report.analysis.findings.compile_causes import Cause
from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model import compiles
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import counted, duration, shortened
from otel_llm_inference.schema import attr

MAX_IN_SUMMARY = 2


def late_compiles(recorded: Recorded) -> Finding | None:
    late, count = recorded.compiles_in("serving"), recorded.incidents.compiles("serving")
    # Those have findings of their own.
    count -= sum(map(compiles.is_refused, late))
    late = [each for each in late if not compiles.is_refused(each)]
    if not count:
        return None
    what = f"{counted(count, 'compile')} after warm-up"
    if not late:
        advice = "Include the traces in the report to see the shapes and who waited."
        return Finding("late-compile", "warning", f"{what}.", ["Only the metrics show them."], advice, count)
    seconds, causes = compiles.elapsed(late), compile_causes.causes(late, Flags(recorded))
    is_partial = count > len(late) or any(compiles.outcome(each) == "running" for each in late)
    time = f"{'at least ' * is_partial}{duration(seconds)}{' in all' * (len(late) > 2 and not is_partial)}"
    stalled = _stalled(recorded, late)
    summary = f"{what} stalled {stalled} for {time}" if stalled else f"{what} took {time}"
    said = [each.words for each in causes[:MAX_IN_SUMMARY]]
    if others := causes[MAX_IN_SUMMARY:]:
        said.append(f"and {counted(len(others), 'other cause')}")
    summary += f": {'; '.join([*said, *_after_preemptions(late)])}"
    evidence, waiting = [*_by_cause(causes), *_evidence(late, count)], seconds * _mean_waiting(late)
    advice = _advice(late, causes)
    return Finding("late-compile", "warning", f"{summary}.", evidence, advice, count, seconds, waiting=waiting)


def advice_for(recorded: Recorded, found: Sequence[Span]) -> str | None:
    """For a request that waited for these."""
    late = [each for each in found if compiles.stage(each) == "serving" and not compiles.is_refused(each)]
    return _advice(late, compile_causes.causes(late, Flags(recorded))) if late else None


def _mean_waiting(late: list[Span]) -> float:
    waiting = [each.requests_named + (each.attributes.integer(attr.REQUESTS_BEHIND) or 0) for each in late]
    return statistics.fmean(waiting, [each.seconds + 1e-9 for each in late])


def _stalled(recorded: Recorded, late: list[Span]) -> str | None:
    count, is_exact = recorded.incidents.held_up_by(late)
    return f"{'at least ' * (not is_exact)}{counted(count, 'request')}" if count else None


def _after_preemptions(late: list[Span]) -> Iterator[str]:
    followers = [each for each in late if each.attributes.integer(attr.STEPS_SINCE_PREEMPTION) is not None]
    if len(followers) > 1:
        yield f"{'all' if len(followers) == len(late) else len(followers)} came within a few steps of a preemption"
    elif followers:
        position = late.index(followers[0])
        which = "it" if len(late) == 1 else {0: "the first", 1: "the second"}.get(position, "one")
        ago = followers[0].attributes[attr.STEPS_SINCE_PREEMPTION]
        when = {0: "in the same step as", 1: "one step after"}.get(ago, f"{ago} steps after")
        yield f"{which} came {when} a preemption"


def _evidence(late: list[Span], count: int) -> Iterator[str]:
    slowest = sorted(late, key=lambda each: -each.seconds)[:MAX_LISTED]
    for each in sorted(slowest, key=lambda each: each.start):
        known = each.attributes
        state = {"running": ", and still running", "failed": ", and failed"}.get(compiles.outcome(each), "")
        line = f"{duration(each.seconds)} for {shortened(compiles.subject(each))}{state}"
        if (step := known.integer(attr.STEP_NUMBER)) is not None:
            line = f"Step {step:,}: {line}"
        if inputs := known.texts(attr.COMPILE_INPUTS):
            line += f" on {shortened(', '.join(inputs), 70)}"
        if waiting := each.requests_named:
            behind = known.integer(attr.REQUESTS_BEHIND)
            line += f"; {counted(waiting, 'request')} in the step" + (f", {behind:,} behind it" if behind else "")
        yield f"{line}."
    if len(late) > len(slowest):
        yield f"And {len(late) - len(slowest):,} more, none slower."
    if padded := _with_padding_blocks(late):
        number = padded.attributes.integer
        added, rows = number(attr.PADDING_BLOCKS) or 0, number(attr.BATCH_SIZE) or 0
        yield (
            f"Padding a batch of {rows:,} to {number(attr.PADDED_SIZE) or rows:,} added {added:,} block references "
            f"to the {(number(attr.BLOCK_REFERENCES) or added) - added:,} of the real rows."
        )
    if len(ranks := {each.attributes.integer(attr.RANK) for each in late} - {None}) > 1:
        yield f"Each of {len(ranks)} ranks counts its own compiles; their time is counted once."
    if count > len(late):
        yield f"{count - len(late):,} of them are in the metrics only."


def _with_padding_blocks(late: list[Span]) -> Span | None:
    return next((each for each in late if each.attributes.integer(attr.PADDING_BLOCKS)), None)


def _by_cause(causes: list[Cause]) -> Iterator[str]:
    for cause in causes[:MAX_LISTED] if len(causes) > 1 else ():
        cost = f"{counted(len(cause.compiles), 'compile')}, {duration(compiles.elapsed(cause.compiles))}"
        yield f"{cost}: {cause.words}."


def _advice(late: list[Span], causes: list[Cause]) -> str:
    sentences = (each for cause in causes[:MAX_IN_SUMMARY] for each in re.split(r"(?<=\.) ", cause.advice))
    advice = " ".join(dict.fromkeys(sentences))
    if _with_padding_blocks(late):
        return f"Make the model runner's padding rows refer to no blocks. Failing that, {advice[0].lower()}{advice[1:]}"
    return advice
