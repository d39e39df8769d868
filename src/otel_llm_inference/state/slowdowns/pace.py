"""What a step should take, learnt from the steps before it.

No curve is fitted: graphs, padding and the roofline make the true one jagged. Steps of nearly the same workload share
a cell, whose median is the answer. For a new workload the cells give an upper bound, since more work is never faster,
and k times the work takes at most k times as long.
"""

import heapq
from collections import deque
from math import inf

from msgspec import Struct

from otel_llm_inference.state.steps.step import Workload

KEPT_SAMPLES = 15
KNOWN_SAMPLES = 5
WITNESSES = 3  # samples that must agree on a bound, since one can be too short
MAX_CELLS = 1024
# What is expected may rise only so fast, or a slowdown that creeps in would be learnt as it comes.
MAX_DRIFT, DRIFT_NS = 1.25, 600_000_000_000
STUTTER_FORGOTTEN_NS = 30_000_000_000


class Expected(Struct, gc=False):
    """What a step should take, in nanoseconds."""

    usual: int
    longest: int  # that is still no surprise


class _Cell:
    """The recent times of steps with nearly the same workload."""

    __slots__ = ("best", "expected", "sizes", "times")

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes = sizes
        self.times: deque[int] = deque(maxlen=KEPT_SAMPLES)
        self.expected = Expected(0, 0)
        self.best = inf  # of its medians, lately


class Pace:
    """The step times that one engine has shown, by workload."""

    def __init__(self) -> None:
        # A step with a prefill often runs with no graph, so neither kind says anything of the other.
        self._cells: tuple[dict[tuple[int, ...], _Cell], ...] = ({}, {})

    def expect(self, workload: Workload) -> Expected | None:
        cells = self._cells[workload.prefill_tokens > 0]
        if (own := cells.get(workload.cell)) is not None and len(own.times) >= KNOWN_SAMPLES:
            return own.expected
        a, b, c, d = workload.sizes
        bounds: list[float] = []
        for cell in cells.values():
            e, f, g, h = cell.sizes
            bounds += [cell.expected.usual * max(1, a / e, b / f, c / g, d / h)] * min(len(cell.times), WITNESSES)
        if len(bounds) < WITNESSES:
            return None
        bound = round(heapq.nsmallest(WITNESSES, bounds)[-1])
        return Expected(bound, bound + bound // 3)

    def known(self, workload: Workload) -> int | None:
        cell = self._cells[workload.prefill_tokens > 0].get(workload.cell)
        return cell.expected.usual if cell is not None and len(cell.times) >= KNOWN_SAMPLES else None

    def learn(self, workload: Workload, nanoseconds: int) -> None:
        cells = self._cells[workload.prefill_tokens > 0]
        if (cell := cells.get(workload.cell)) is None:
            if len(cells) == MAX_CELLS:
                del cells[next(iter(cells))]
            cell = cells[workload.cell] = _Cell(workload.sizes)
        cell.times.append(nanoseconds)
        times = sorted(cell.times)
        count = len(times)
        median, high = times[count // 2], times[count * 4 // 5]
        if count == KEPT_SAMPLES:
            relaxed = cell.best * (1 + nanoseconds / DRIFT_NS)
            cell.best = median if median < relaxed else relaxed
        most = MAX_DRIFT * cell.best
        cell.expected = Expected(median if median < most else round(most), high + high // 4)


class Stutter:
    """Short pauses that keep coming between ordinary steps, as under a CPU quota, and have become expected.

    No median of steps shows them.
    """

    def __init__(self, excess: int = 0, time: int = 0) -> None:
        self._excess, self._last = excess, time

    def explains(self, excess: int, time: int) -> bool:
        if time - self._last > STUTTER_FORGOTTEN_NS or not self._excess / 2 <= excess <= self._excess * 1.5:
            return False
        self._last = time
        return True
