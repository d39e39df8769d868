"""The stretches of time in which a whole launch stood still, as under `docker pause` or a snapshot of its machine."""

from collections import deque

MIN_FREEZE_NS = 500_000_000
MAX_FREEZES = 256


class Freezes:
    """The times in which the reporter did not run and no process recorded anything."""

    def __init__(self) -> None:
        self.last_end = 0
        self._stretches: deque[tuple[int, int]] = deque(maxlen=MAX_FREEZES)

    def reporter_was_frozen(self, start: int, end: int) -> None:
        if end - start >= MIN_FREEZE_NS:
            self._stretches.append((start, end))
            self.last_end = end

    def heard(self, time: int) -> None:
        """Some process was running at this time, so the reporter may have been stopped alone."""
        later = []
        while self._stretches and self._stretches[-1][1] > time:
            start, end = self._stretches.pop()
            later += [(time, end), (start, time)] if start < time else [(start, end)]
        for start, end in reversed(later):
            self.reporter_was_frozen(start, end)

    def within(self, start: int, end: int) -> int:
        """How much of the time from `start` to `end` was frozen."""
        if start >= self.last_end:
            return 0
        return sum(max(0, min(end, thawed) - max(start, frozen)) for frozen, thawed in self._stretches)

    def elapsed(self, start: int, end: int) -> int:
        """The time from `start` to `end` in which the launch could run."""
        return end - start - self.within(start, end)
