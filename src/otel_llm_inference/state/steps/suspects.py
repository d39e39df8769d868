"""The steps that may have caused a crash."""

from otel_llm_inference import device_faults
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.tracker import Steps


def device_fault(steps: Steps) -> str:
    """The fault with which a worker's call failed, or an empty string."""
    return device_faults.named_in(steps.failed.error[1]) if steps.failed and steps.failed.error else ""


def of_crash(steps: Steps, is_device_fault: bool, is_killed: bool) -> list[Step]:
    """The likeliest first. An ordinary error has one suspect, the step that raised it."""
    if (current := steps.failed or steps.running()) is None:
        return []
    # These were launched, and their results never came.
    on_device = [each for each in steps.in_flight.values() if each.returned and each is not current]
    if steps.failed:
        on_device = [each for each in on_device if each.number < current.number]
    if is_device_fault:  # a launch takes far less time than its kernels, so the device was probably still in the oldest
        return [*sorted([current, *on_device], key=lambda each: each.number), *_still_drafting(steps)]
    # A fault can also abort the process, which then says nothing.
    return [current, *on_device] if is_killed else [current]


def _still_drafting(steps: Steps) -> list[Step]:
    """A step's result is copied out before its draft model runs, so the result does not clear that step."""
    settings = steps.scheduler.descriptions.get("settings", {})
    has_drafts = "num_speculative_tokens" in settings or "speculative_algorithm" in settings
    last = steps.last_completed
    return [last] if has_drafts and last is not None and last is not steps.failed else []
