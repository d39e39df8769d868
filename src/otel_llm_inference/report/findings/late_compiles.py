"""Compiles after warm-up: who waited, which sizes were missed, and what led there."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from otel_llm_inference.report import compiles
from otel_llm_inference.report.findings.finding import MOST_LISTED, Finding
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.telemetry import Span
from otel_llm_inference.report.wording import counted, duration, listed, shortened
from otel_llm_inference.schema import attr


class _Miss(NamedTuple):
    noun: str
    sizes: list[int]
    warmed: list[int]

    @property
    def words(self) -> str:
        if self.noun.endswith("="):
            return f"{self.noun}{listed(self.sizes)}"
        return f"{self.noun}{'s' * (len(self.sizes) > 1)} {listed(self.sizes)}"


def late_compiles(recorded: Recorded) -> Finding | None:
    late, count = recorded.compiles_in("serving"), recorded.compile_count("serving")
    if not count:
        return None
    what = f"{counted(count, 'compile')} after warm-up"
    if not late:
        advice = "Include the traces in the report to see the shapes and who waited."
        return Finding("late-compile", "warning", f"{what}.", ["Only the metrics show them."], advice, count)
    seconds, misses = compiles.elapsed(late), _misses(late)
    is_partial = count > len(late) or any(compiles.outcome(each) == "running" for each in late)
    time = f"{'at least ' * is_partial}{duration(seconds)}{' in all' * (len(late) > 2 and not is_partial)}"
    stalled = _stalled(recorded, late)
    summary = f"{what} stalled {stalled} for {time}" if stalled else f"{what} took {time}"
    if causes := [*_causes(late, misses), *_after_preemptions(late)]:
        summary += f": {'; '.join(causes)}"
    evidence, waiting = list(_evidence(late, count)), seconds * _mean_waiting(late)
    advice = _advice(late, misses)
    return Finding("late-compile", "warning", f"{summary}.", evidence, advice, count, seconds, waiting=waiting)


def _mean_waiting(late: list[Span]) -> float:
    waiting = [each.requests_named + (each.attributes.integer(attr.REQUESTS_BEHIND) or 0) for each in late]
    return statistics.fmean(waiting, [each.seconds + 1e-9 for each in late])


def _stalled(recorded: Recorded, late: list[Span]) -> str | None:
    named = {(each.engine, id) for each in late for id in each.attributes.texts(attr.REQUEST_IDS)}
    largest_step = max(each.requests_named for each in late)
    count = max(len(named), largest_step, sum(bool(each.compile_wait_seconds) for each in recorded.requests))
    has_omissions = any(each.attributes.integer(attr.REQUEST_IDS_OMITTED) for each in late)
    is_floor = has_omissions and len(late) > 1 and len(recorded.requests) < recorded.request_count
    return f"{'at least ' * is_floor}{counted(count, 'request')}" if count else None


def _misses(late: list[Span]) -> list[_Miss]:
    """The dimensions that took a size which warm-up never had, the costliest first."""
    groups: defaultdict[tuple[str, str], list[Span]] = defaultdict(list)
    for each in late:
        dimension, size = each.attributes.text(attr.MISS_DIMENSION), each.attributes.integer(attr.MISS_SIZE)
        if dimension and size is not None and size not in each.attributes.integers(attr.MISS_WARMED_SIZES):
            groups[compiles.subject(each), dimension].append(each)
    misses: dict[tuple[int, ...], _Miss] = {}
    for (_, dimension), group in sorted(groups.items(), key=lambda item: -compiles.elapsed(item[1])):
        sizes = {each.attributes[attr.MISS_SIZE] for each in group}
        warmed = {size for each in group for size in each.attributes.integers(attr.MISS_WARMED_SIZES)}
        miss = _Miss(_noun(dimension, group), sorted(sizes), sorted(warmed - sizes))
        # After graph breaks, each part misses the same sizes under a name of its own.
        misses.setdefault((*miss.sizes, -1, *miss.warmed), miss)
    return list(misses.values())


def _noun(dimension: str, group: list[Span]) -> str:
    """A tensor's dimension gets the operator's word for it only if every one of its misses bears that out."""

    def always_equals(*keys: str) -> bool:
        return all(each.attributes[attr.MISS_SIZE] in map(each.attributes.integer, keys) for each in group)

    if dimension == "batch" or (dimension.endswith("[0]") and always_equals(attr.BATCH_SIZE, attr.PADDED_SIZE)):
        return "batch size"
    return "token count" if always_equals(attr.BATCH_TOKENS) else f"{shortened(dimension)}="


def _causes(late: list[Span], misses: list[_Miss]) -> Iterator[str]:
    for miss in misses[:2]:
        warmed = miss.warmed
        known = ", ".join(map(str, warmed)) if len(warmed) <= 8 else f"{len(warmed)} sizes up to {warmed[-1]}"
        yield f"{miss.words} {'were' if len(miss.sizes) > 1 else 'was'} not warmed (warmed: {known or 'none'})"
    if misses:
        return
    slowest = max(late, key=lambda each: each.seconds)
    subject = shortened(compiles.subject(slowest))
    if guard := compiles.failed_guard(slowest):
        yield f"{subject} was compiled again because a guard failed ({guard})"
    elif attr.NEAREST in slowest.attributes:
        yield f"warm-up never ran {subject} with this combination of sizes"
    else:
        yield f"warm-up did not cover {subject} as it was called"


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
    slowest = sorted(late, key=lambda each: -each.seconds)[:MOST_LISTED]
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


def _advice(late: list[Span], misses: list[_Miss]) -> str:
    slowest = max(late, key=lambda each: each.seconds)
    kind = slowest.attributes.text(attr.COMPILE_KIND)
    if misses:
        miss = misses[0]
        advice = f"Add {miss.words} to warm-up"
        if miss.warmed and miss.sizes[-1] > miss.warmed[-1]:
            advice += f", or keep the scheduler from going above {miss.warmed[-1]}"
        else:
            advice += ", or pad up to a size that is warmed"
        advice += ". To compile once for all sizes, use torch._dynamo.mark_dynamic." if kind == "dynamo" else "."
    elif kind == "triton":
        advice = "Send a request like this one before taking traffic, and keep TRITON_CACHE_DIR between starts."
    elif attr.COMPILE_REASON in slowest.attributes:
        advice = "Keep what the guard tests the same from call to call, or run each of its values in warm-up."
    else:
        advice = "Make the same call in warm-up. The page has each compile's inputs and stack."
    if _with_padding_blocks(late):
        return f"Make the model runner's padding rows refer to no blocks. Failing that, {advice[0].lower()}{advice[1:]}"
    return advice
