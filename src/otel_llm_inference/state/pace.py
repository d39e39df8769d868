"""What a step should take, learnt from the steps before it.

No curve is fitted: graphs, padding and the roofline make the true one jagged. Steps of nearly the same workload share
a cell, whose median is the answer. For a new workload the cells give an upper bound, since more work is never faster,
and k times the work takes at most k times as long.
"""

import heapq
import math
from collections import deque
from typing import NamedTuple

KEPT_SAMPLES = 15
KNOWN_SAMPLES = 5
WITNESSES = 3  # samples that must agree on a bound, since one can be too short
MOST_CELLS = 1024
# What is expected may rise only so fast, or a slowdown that creeps in would be learnt as it comes.
MOST_DRIFT, DRIFT_NS = 1.25, 600_000_000_000
# Below these, attention costs next to nothing.
_FREE_CONTEXT, _FREE_PAIRS = 2048, 1 << 19
_FINE, _COARSE = 1 / math.log(1.2), 1 / math.log(1.4)


class Workload(NamedTuple):
    prefill_tokens: int
    decode_tokens: int
    context: int  # tokens in the KV cache of the whole batch
    pairs: int  # of a prefill token and one that it attends to

    def sizes(self) -> tuple[int, int, int, int]:
        prefill, decode, context, pairs = self
        return prefill + decode or 1, decode + 8, context + _FREE_CONTEXT, pairs + _FREE_PAIRS


class Expected(NamedTuple):
    usual: int
    longest: int  # that is still no surprise


class _Cell:
    __slots__ = ("best", "expected", "sizes", "times")

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes = sizes
        self.times: deque[int] = deque(maxlen=KEPT_SAMPLES)
        self.expected = Expected(0, 0)
        self.best = math.inf  # of its medians, lately


class Pace:
    def __init__(self) -> None:
        # A step with a prefill often runs with no graph, so neither kind says anything of the other.
        self._cells: tuple[dict[tuple[int, ...], _Cell], ...] = ({}, {})

    def expect(self, workload: Workload) -> Expected | None:
        cells, sizes = self._cells[workload.prefill_tokens > 0], workload.sizes()
        if (own := cells.get(_key(sizes))) is not None and len(own.times) >= KNOWN_SAMPLES:
            return own.expected
        a, b, c, d = sizes
        bounds: list[float] = []
        for cell in cells.values():
            e, f, g, h = cell.sizes
            bounds += [cell.expected.usual * max(1, a / e, b / f, c / g, d / h)] * min(len(cell.times), WITNESSES)
        if len(bounds) < WITNESSES:
            return None
        bound = round(heapq.nsmallest(WITNESSES, bounds)[-1])
        return Expected(bound, bound + bound // 3)

    def known(self, workload: Workload) -> int | None:
        cell = self._cells[workload.prefill_tokens > 0].get(_key(workload.sizes()))
        return cell.expected.usual if cell is not None and len(cell.times) >= KNOWN_SAMPLES else None

    def learn(self, workload: Workload, nanoseconds: int) -> None:
        cells, sizes = self._cells[workload.prefill_tokens > 0], workload.sizes()
        if (cell := cells.get(key := _key(sizes))) is None:
            if len(cells) == MOST_CELLS:
                del cells[next(iter(cells))]
            cell = cells[key] = _Cell(sizes)
        cell.times.append(nanoseconds)
        times = sorted(cell.times)
        high = times[len(times) * 4 // 5]
        median = times[len(times) // 2]
        if len(times) == KEPT_SAMPLES:
            cell.best = min(median, cell.best * (1 + nanoseconds / DRIFT_NS))
        cell.expected = Expected(round(min(median, MOST_DRIFT * cell.best)), high + high // 4)


def _key(sizes: tuple[int, int, int, int]) -> tuple[int, ...]:
    tokens, decode, context, pairs = map(math.log, sizes)
    return int(tokens * _FINE), int(decode * _COARSE), int(context * _COARSE), int(pairs * _COARSE)
