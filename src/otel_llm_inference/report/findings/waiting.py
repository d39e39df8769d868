"""Waiting that no compile, preemption or stall explains."""

import statistics

from otel_llm_inference.report.findings.finding import Finding
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.wording import counted, duration, share, shortened
from otel_llm_inference.schema import attr, span

SLOW_STEP_SECONDS = 2
SLOW_STEP_FACTOR = 10
LONG_QUEUE_SECONDS = 5


def slow_steps(recorded: Recorded) -> Finding | None:
    """Only decode steps are compared: a long prompt makes a step slow by right."""
    stalled = {each.attributes.integer(attr.STEP_NUMBER) for each in recorded.spans(span.STALL)}
    decoding = [step for step in recorded.steps if step.kind == "decode" and step.number not in stalled]
    usual = statistics.median_low(step.seconds for step in decoding) if decoding else 0
    slow = [step for step in decoding if step.seconds >= max(SLOW_STEP_SECONDS, SLOW_STEP_FACTOR * usual)]
    if not slow:
        return None
    slow.sort(key=lambda step: -step.seconds)
    summary = f"{counted(len(slow), 'decode step')} took up to {duration(slow[0].seconds)}, with no compile to blame"
    evidence = [f"Step {step.number or 0:,} took {duration(step.seconds)}." for step in slow[:3]]
    advice = "To get the stacks of the next one, set OTEL_LLM_INFERENCE_STALL_SECONDS=1."
    seconds, waiting = sum(step.seconds for step in slow), sum(step.seconds * (step.batch_size or 1) for step in slow)
    summary += f"; the usual one takes {duration(usual)}."
    return Finding("slow-step", "warning", summary, evidence, advice, len(slow), seconds, waiting=waiting)


def queueing(recorded: Recorded) -> Finding | None:
    """A note, since a program that submits all its work at once queues by design."""
    long = [each for each in recorded.requests if (each.queued_seconds or 0) >= LONG_QUEUE_SECONDS]
    queued = sum(each.queued_seconds or 0 for each in recorded.requests)
    total = sum(each.seconds for each in recorded.requests)
    if not long or queued < total / 2:
        return None
    longest = max(long, key=lambda each: each.queued_seconds or 0)
    summary = f"Requests spent {share(queued, total)} of their time queued, before their first step."
    evidence = [f"The longest wait was {duration(longest.queued_seconds or 0)}, for {shortened(longest.id)}."]
    advice = "Unless something above held the engine up, it is at its limit: allow a larger batch, or add replicas."
    return Finding("queueing", "note", summary, evidence, advice, len(long), longest.queued_seconds, waiting=queued)
