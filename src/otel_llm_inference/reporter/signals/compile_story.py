"""What the scheduler's events add to a compile in a step: who waited, and what led to it."""

from collections.abc import Mapping
from typing import Any

from otel_llm_inference import text
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.reporter.signals import descriptions
from otel_llm_inference.reporter.signals.steps import StepSignals
from otel_llm_inference.schema import attr
from otel_llm_inference.state.steps.step import Step

MAX_PREEMPTION_LINKS = 8


def circumstances(steps: StepSignals, step: Step) -> tuple[dict[str, AttributeValue], list[SpanIds]]:
    if step.is_plain:
        return descriptions.of_batch(step), []
    scheduled, in_step = step.scheduled, set(step.requests)
    behind = sum(
        request.engine == steps.engine.key and request.end is None and id not in in_step
        for id, request in steps.engine.open_requests.by_id.items()
    )
    attributes = descriptions.of_batch(step) | {attr.REQUESTS_BEHIND: behind}
    preemptions = steps.preemptions.shortly_before(scheduled.number)
    if preemptions:
        attributes |= {
            attr.RECENT_PREEMPTIONS: len(preemptions),
            attr.STEPS_SINCE_PREEMPTION: scheduled.number - preemptions[-1].event.step,
            attr.SIZE_BEFORE_PREEMPTION: preemptions[0].batch_size_before,
        }
    linked = [each for each in preemptions if not each.was_dropped][-MAX_PREEMPTION_LINKS:]
    for each in linked:
        each.is_linked = True
    return attributes, [each.ids for each in linked]


def summary(known: Mapping[str, Any]) -> str:
    """The attributes that matter most, in one line that can be read without the reference."""
    parts = []
    if attr.MISS_DIMENSION in known:
        size, warmed = known[attr.MISS_SIZE], known[attr.MISS_WARMED_SIZES]
        nearest = min(warmed, key=lambda each: abs(each - size))
        how = "beyond the largest warmed," if known[attr.MISS_BEYOND_LARGEST] else "and the nearest warmed is"
        how = "which was warmed, but not with the rest of this shape" if nearest == size else f"{how} {nearest}"
        parts.append(f"{known[attr.MISS_DIMENSION]} is {size}, {how}")
        if attr.COMPILE_GUARD in known and not text.SIZE_GUARD.search(known[attr.COMPILE_GUARD]):
            parts.append(known[attr.COMPILE_GUARD])
    elif attr.COMPILE_CHANGES in known:
        parts += known[attr.COMPILE_CHANGES][:3]
    elif guard := known.get(attr.COMPILE_GUARD, known.get(attr.COMPILE_REASON)):
        parts.append(guard.partition("\n")[0][:200])
    if attr.RECENT_PREEMPTIONS in known:
        ago = known[attr.STEPS_SINCE_PREEMPTION]
        when = {0: "in this step", 1: "in the step before"}.get(ago, f"{ago} steps earlier")
        parts.append(
            f"preemptions: {known[attr.RECENT_PREEMPTIONS]} from a batch of {known[attr.SIZE_BEFORE_PREEMPTION]}, "
            f"the last {when}"
        )
    if known.get(attr.PADDED_SIZE, 0) > known.get(attr.BATCH_SIZE, 1 << 30):
        parts.append(f"a batch of {known[attr.BATCH_SIZE]} was padded to {known[attr.PADDED_SIZE]}")
    if padding := known.get(attr.PADDING_BLOCKS):
        parts.append(f"padding rows added {padding} block references to {known[attr.BLOCK_REFERENCES] - padding}")
    if attr.REQUESTS_BEHIND in known:
        parts.append(f"requests held up: {known[attr.BATCH_SIZE]} in the step, {known[attr.REQUESTS_BEHIND]} behind it")
    return "; ".join(parts)
