"""Running totals of where an engine's time went, so that a request's share is a difference between two moments."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from operator import add, sub

RECENT_MOMENTS = 4096
_Row = tuple[float, ...]


class Timeline:
    """Between two moments, totals grow evenly. Of old moments it keeps only those that will be asked for."""

    def __init__(self, columns: int, wanted: Callable[[], Iterable[int]]) -> None:
        self._wanted, self._most = wanted, 2 * RECENT_MOMENTS
        self.end = 0
        self._times = [0]
        self._rows: list[_Row] = [(0,) * columns]

    def add(self, end: int, amounts: Sequence[float] = ()) -> None:
        """With no amounts, the time went to none of the columns."""
        self.end, last = end, self._rows[-1]
        self._times.append(end)
        self._rows.append(tuple(map(add, last, amounts)) if amounts else last)
        if len(self._times) > self._most:
            oldest = self._times[-RECENT_MOMENTS]
            kept = sorted({0, *(time for time in self._wanted() if time < oldest)})
            self._rows[:-RECENT_MOMENTS], self._times[:-RECENT_MOMENTS] = [*map(self._at, kept)], kept
            self._most = 2 * len(self._times)

    def take_back(self, count: int) -> None:
        del self._times[len(self._times) - count :], self._rows[len(self._rows) - count :]
        self.end = self._times[-1]

    def between(self, start: int, end: int) -> _Row:
        return tuple(map(sub, self._at(end), self._at(start)))

    def _at(self, time: int) -> _Row:
        times, rows = self._times, self._rows
        if time >= times[-1]:
            return rows[-1]
        if times[at := bisect_left(times, time)] == time or not at or rows[at] is rows[at - 1]:
            return rows[at]
        share = (time - times[at - 1]) / (times[at] - times[at - 1])
        return tuple([a + (b - a) * share for a, b in zip(rows[at - 1], rows[at], strict=True)])
