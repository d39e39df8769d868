"""What a step should take, learnt from the steps before it.

No curve is fitted: graphs, padding and the roofline make the true one jagged. Steps of nearly the same workload share
a cell, whose median is the answer. For a new workload the cells give an upper bound, since more work is never faster,
and k times the work takes at most k times as long.
"""

import heapq
from collections import deque
from math import floor, inf, log

from msgspec import Struct

KEPT_SAMPLES = 15
KNOWN_SAMPLES = 5
WITNESSES = 3  # samples that must agree on a bound, since one can be too short
MAX_CELLS = 1024
# What is expected may rise only so fast, or a slowdown that creeps in would be learnt as it comes.
MAX_DRIFT, DRIFT_NS = 1.25, 600_000_000_000
# Below these, attention costs next to nothing.
_FREE_CONTEXT, _FREE_PAIRS = 2048, 1 << 19
_FINE, _COARSE = 1 / log(1.2), 1 / log(1.4)


class Workload(Struct, gc=False):
    prefill_tokens: int
    decode_tokens: int
    context: int  # tokens in the KV cache of the whole batch
    pairs: int  # of a prefill token and one that it attends to
    sizes: tuple[int, int, int, int] = (0, 0, 0, 0)
    cell: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        tokens, decode, context, pairs = self.sizes = (
            self.prefill_tokens + self.decode_tokens or 1,
            self.decode_tokens + 8,
            self.context + _FREE_CONTEXT,
            self.pairs + _FREE_PAIRS,
        )
        self.cell = (
            floor(log(tokens) * _FINE),
            floor(log(decode) * _COARSE),
            floor(log(context) * _COARSE),
            floor(log(pairs) * _COARSE),
        )


class Expected(Struct, gc=False):
    usual: int
    longest: int  # that is still no surprise


class _Cell:
    __slots__ = ("best", "expected", "sizes", "times")

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes = sizes
        self.times: deque[int] = deque(maxlen=KEPT_SAMPLES)
        self.expected = Expected(0, 0)
        self.best = inf  # of its medians, lately


class Pace:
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
