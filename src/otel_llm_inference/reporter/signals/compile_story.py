"""What the scheduler's events add to a compile in a step: who waited, and what led to it."""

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
