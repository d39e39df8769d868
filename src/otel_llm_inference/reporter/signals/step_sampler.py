"""Chooses which steps become spans."""

from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.state.steps.step import Step

SAMPLES_A_SECOND = 2
NOTABLE_A_SECOND = 20
OUTLIER_FACTOR = 4
OUTLIER_FLOOR_NS = 5_000_000
_STEPS_TO_LEARN = 8


class RateCap:
    """A token bucket that holds one second's worth."""

    def __init__(self, per_second: int) -> None:
        self._interval = 10**9 // per_second
        self._next = 0  # when it next holds a token

    def allows(self, time: int) -> bool:
        if time < self._next:
            return False
        self._next = max(self._next + self._interval, time - 10**9 + 2 * self._interval)
        return True


class Outliers:
    """Compares a step with recent ones of about as many tokens, so that a long prefill is not odd in itself."""

    def __init__(self) -> None:
        self._usual: dict[int, tuple[int, float]] = {}

    def includes(self, tokens: int, duration: int) -> bool:
        size = tokens.bit_length()
        seen, usual = self._usual.get(size, (0, duration))
        # While learning take the fastest, and afterwards clip, so that one stall does not become the norm.
        if seen < _STEPS_TO_LEARN:
            self._usual[size] = seen + 1, min(usual, duration)
            return False
        is_outlier = duration > usual * OUTLIER_FACTOR and duration > usual + OUTLIER_FLOOR_NS
        clipped = max(usual * OUTLIER_FACTOR, usual + OUTLIER_FLOOR_NS) if is_outlier else duration
        self._usual[size] = seen, usual + (clipped - usual) / 16
        return is_outlier


class StepSampler:
    """The choice of one engine's steps that become spans."""

    def __init__(self, mode: str, metrics: Metrics) -> None:
        self._mode = mode
        self._metrics = metrics
        self._outliers = Outliers()
        self._sample_cap = RateCap(SAMPLES_A_SECOND)
        self._notable_cap = RateCap(NOTABLE_A_SECOND)

    def reason_to_keep(self, step: Step, start: int, end: int, has_preempted: bool) -> str | None:
        if self._mode == "none":
            return None
        is_outlier = self._outliers.includes(step.tokens or step.scheduled.size or 0, end - start)
        if step.compiles or step.incident:  # never capped, since other spans point to it
            return "error" if step.error else "compile" if step.compiles else step.incident
        notable = "error" if step.error else "preemption" if has_preempted else "outlier" if is_outlier else None
        if self._mode == "all":
            return notable or "all"
        if notable is None:
            return "sample" if self._sample_cap.allows(end) else None
        if self._notable_cap.allows(end):
            return notable
        self._metrics.dropped("rate_cap")
        return None
