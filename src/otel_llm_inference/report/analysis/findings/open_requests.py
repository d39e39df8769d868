"""A queue at a window's end. The window has only the requests that ended, and those may not have waited in it."""

from otel_llm_inference.report.analysis.finding import Finding
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.telemetry import OpenRequests
from otel_llm_inference.report.wording import duration

_MIN_GROWTH, _MIN_PASSED_OVER = 20, 5  # requests


def open_queue(recorded: Recorded) -> Finding | None:
    for launch, each in recorded.still_open.items():
        if summary := _growth(recorded, each) or _passed_over(recorded, launch, each):
            advice = "`otel-llm-inference top` shows what they wait for."
            return Finding("queueing", "warning", summary, [], advice, each.waiting)
    return None


def _growth(recorded: Recorded, queue: OpenRequests) -> str | None:
    has_grown = queue.waiting >= queue.waiting_at_start + max(_MIN_GROWTH, recorded.request_count / 10)
    # A program that submits all its work at once begins with no queue, and has one by design.
    if has_grown and (queue.waiting_at_start or recorded.metered.has_server):
        return f"The queue grew from {queue.waiting_at_start:,} to {queue.waiting:,} requests, and is still there."
    return None


def _passed_over(recorded: Recorded, launch: int, queue: OpenRequests) -> str | None:
    """In a queue that moves, the requests that end have waited as long in all as the queue's length says."""
    if queue.fewest_lately < _MIN_PASSED_OVER or not recorded.metered.has_server:
        return None
    seconds = queue.lately_seconds
    ended = (each for each in recorded.requests if each.engine[0] == launch and each.end > queue.lately_since)
    waited = sum((each.queued_seconds or 0) + (each.preempted_seconds or 0) for each in ended)
    if waited < queue.fewest_lately * seconds / 2:
        stood = f"At least {queue.fewest_lately:,} requests were in the queue for all of the last {duration(seconds)}"
        return f"{stood}, and are still there. The requests that ended do not show that wait."
    return None
