"""Chooses which steps become spans."""

SAMPLES_A_SECOND = 2
TELLING_A_SECOND = 20
OUTLIER_FACTOR = 4
OUTLIER_FLOOR_NS = 5_000_000
_STEPS_TO_LEARN = 8


class RateCap:
    """A token bucket that holds one second's worth."""

    def __init__(self, per_second: int) -> None:
        self._per_second = per_second
        self._tokens = float(per_second)
        self._time = 0

    def allows(self, time: int) -> bool:
        earned = max(0, time - self._time) * self._per_second / 1e9
        self._tokens, self._time = min(self._per_second, self._tokens + earned), max(time, self._time)
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Outliers:
    """Compares a step with recent ones of about as many tokens, so that a long prefill is not odd in itself."""

    def __init__(self) -> None:
        self._usual: dict[int, tuple[int, float]] = {}

    def includes(self, tokens: int, duration: int) -> bool:
        seen, usual = self._usual.get(tokens.bit_length(), (0, duration))
        limit = max(usual * OUTLIER_FACTOR, usual + OUTLIER_FLOOR_NS)
        # While learning take the fastest, and afterwards clip, so that one stall does not become the norm.
        learning = seen < _STEPS_TO_LEARN
        usual = min(usual, duration) if learning else usual + (min(duration, limit) - usual) / 16
        self._usual[tokens.bit_length()] = seen + 1, usual
        return not learning and duration > limit
