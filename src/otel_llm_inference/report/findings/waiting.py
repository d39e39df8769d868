"""Waiting that no compile, preemption or stall explains."""

from otel_llm_inference.report.findings.finding import Finding
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.wording import duration, share, shortened

LONG_QUEUE_SECONDS = 5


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
