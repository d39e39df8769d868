"""Running totals of where an engine's time went, so that a request's share is a difference between two moments."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from operator import add, sub
from typing import NamedTuple

from msgspec import Struct

from otel_llm_inference.state.attribution.admission import BATCH_SLOTS, KV_BLOCKS, OTHER, TOKEN_BUDGET

RECENT_MOMENTS = 4096
MAX_SUSPECTED = 2048
_Row = tuple[float, ...]


class Spent(NamedTuple):
    """What a stretch of an engine's time went to, in nanoseconds."""

    # The whole engine stood still. The fields after these three divide up only the rest of the time.
    compile: float = 0
    slowdown: float = 0
    resting: float = 0
    # For the requests in the batch.
    prefills: float = 0  # what prefills added to its steps
    per_member: float = 0  # the remainder of each step, divided by its batch size
    # For the requests in the queue, by why the step had no room for them.
    kv_blocks: float = 0
    batch_slots: float = 0
    token_budget: float = 0
    prefills_with_room: float = 0  # what prefills added to steps that did have room


_NOTHING = Spent()


class Interval(Struct, gc=False):
    """A step with the gap before it, or a time between steps."""

    start: int
    end: int
    reason: str = OTHER  # why waiting requests had no room
    compiling: int = 0
    lost: int = 0  # more than the step should have taken
    prefill_share: float = 0
    members: int = 0
    is_rest: bool = False
    options: float = 0  # what some members' sampling options added to it

    def spent(self, is_slowdown: bool) -> _Row:
        """The fields of a `Spent`, or nothing if all are zero. Outside a slowdown, lost time stays in its step."""
        reason = self.reason
        if reason == OTHER and not (self.members or self.compiling or self.lost or self.prefill_share or self.is_rest):
            return ()
        lost = self.lost if is_slowdown else 0
        rest = self.end - self.start - self.compiling - lost
        prefills = rest * self.prefill_share
        return (
            self.compiling,
            lost,
            rest if self.is_rest else 0,
            prefills,
            (rest - prefills - self.options) / self.members if self.members else 0,
            rest if reason == KV_BLOCKS else 0,
            rest if reason == BATCH_SLOTS else 0,
            rest if reason == TOKEN_BUDGET else 0,
            prefills if reason == OTHER else 0,
        )


class Timeline:
    """One engine's totals at the end of each interval. Within an interval they grow evenly."""

    def __init__(self) -> None:
        self.end = 0
        self.is_full = False
        self._times = [0]
        self._rows: list[_Row] = [_NOTHING]
        self._capacity = 2 * RECENT_MOMENTS
        # The intervals since steps turned slow, while too few have been to be sure.
        self._suspected: deque[Interval] = deque(maxlen=MAX_SUSPECTED)

    def add_between_steps(self, end: int, reason: str = OTHER, is_rest: bool = False) -> None:
        if end > self.end:
            self._add(Interval(self.end, end, reason, is_rest=is_rest), is_slowdown=False, is_suspected=False)

    def add_step(self, interval: Interval, is_slowdown: bool, is_suspected: bool) -> None:
        """A slowdown is certain only after several steps, and then the earlier ones are booked again as part of it."""
        if is_slowdown and self._suspected:
            kept = len(self._times) - len(self._suspected)
            del self._times[kept:], self._rows[kept:]
            for each in self._suspected:
                self._append(each.end, each.spent(is_slowdown=True))
        if not is_suspected:
            self._suspected.clear()
        if interval.end > self.end:
            self._add(interval, is_slowdown, is_suspected)

    def between(self, start: int, end: int) -> Spent:
        first, last = self._at(start), self._at(end)
        return _NOTHING if first is last else tuple.__new__(Spent, map(sub, last, first))

    def thin(self, wanted: Iterable[int]) -> None:
        """Of old moments, keep only those that will be asked for."""
        oldest = self._times[-RECENT_MOMENTS]
        kept = sorted({0, *(time for time in wanted if time < oldest)})
        self._rows[:-RECENT_MOMENTS], self._times[:-RECENT_MOMENTS] = [*map(self._at, kept)], kept
        self._capacity, self.is_full = 2 * len(self._times), False

    def _add(self, interval: Interval, is_slowdown: bool, is_suspected: bool) -> None:
        self._append(interval.end, interval.spent(is_slowdown))
        if is_suspected or self._suspected:
            self._suspected.append(interval)

    def _append(self, end: int, spent: _Row) -> None:
        self.end, last = end, self._rows[-1]
        self._times.append(end)
        self._rows.append(tuple(map(add, last, spent)) if spent else last)
        self.is_full = len(self._times) > self._capacity

    def _at(self, time: int) -> _Row:
        times, rows = self._times, self._rows
        if time >= times[-1]:
            return rows[-1]
        if times[at := bisect_left(times, time)] == time or not at or rows[at] is rows[at - 1]:
            return rows[at]
        share = (time - times[at - 1]) / (times[at] - times[at - 1])
        return tuple([a + (b - a) * share for a, b in zip(rows[at - 1], rows[at], strict=True)])
