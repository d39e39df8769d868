"""A real GPU's step time for Llama-3.1-8B, put together from its measured kernel times.

The folder has `dense.csv`, `per_sequence.csv` and `attention.csv`, as LLMServingSim (casys-kaist/LLMServingSim)
publishes them for each GPU. They are not part of this project.
"""

import csv
from bisect import bisect_left
from collections import defaultdict
from pathlib import Path

from gpu_curve import CURVES, padded

LAYERS = 32
CALLS = {"embedding": 1, "final_layernorm": 1, "lm_head": 1, "sampler": 1, "layernorm": 2 * LAYERS}
SMALLEST_CHUNK, LARGEST_CHUNK = 16, 2048  # that were measured


def curve_named(name):
    """One of the made-up curves, or a folder of measurements."""
    return CURVES.get(name) or MeasuredCurve(Path(name))


class Grid:
    """Measurements at some points of several dimensions. It is straight between them, and beyond the last two."""

    def __init__(self, points):
        groups = defaultdict(list)
        for first, *rest in points:
            groups[first].append(rest)
        self.keys = sorted(groups)
        self.values = [Grid(groups[key]) if len(groups[key][0]) > 1 else groups[key][0][0] for key in self.keys]

    def __call__(self, first, *rest):
        keys, high = self.keys, min(bisect_left(self.keys, first), len(self.keys) - 1)
        upper = self.values[high](*rest) if rest else self.values[high]
        if not high or keys[high] == first:
            return upper
        lower = self.values[high - 1](*rest) if rest else self.values[high - 1]
        return lower + (upper - lower) * (first - keys[high - 1]) / (keys[high] - keys[high - 1])


class MeasuredCurve:
    def __init__(self, folder):
        self._dense, self._per_sequence = _all_layers(folder / "dense.csv"), _all_layers(folder / "per_sequence.csv")
        self._attention = Grid([*map(float, row)] for row in _rows(folder / "attention.csv"))

    def seconds(self, rows):
        """Each row is a request's tokens in this step, and those that it had computed before."""
        decoding = [before for now, before in rows if now == 1]
        beside = len(decoding), sum(decoding) / max(1, len(decoding))
        microseconds = _scaled(self._dense, padded(sum(now for now, _ in rows))) + _scaled(
            self._per_sequence, len(rows)
        )
        # A chunk was measured with decodes beside it, so the largest takes them and the others run alone.
        for chunk in sorted(_chunks(rows), reverse=True) or [(0, 0)]:
            microseconds, beside = microseconds + LAYERS * self._attention(*chunk, *beside), (0, 0)
        return microseconds / 1e6


def _chunks(rows):
    for now, before in rows:
        for done in range(0, now, LARGEST_CHUNK) if now > 1 else ():
            yield max(SMALLEST_CHUNK, min(now - done, LARGEST_CHUNK)), before + done


def _rows(path):
    return [*csv.reader(path.read_text().splitlines())][1:]


def _all_layers(path):
    totals = defaultdict(float)
    for kernel, size, microseconds in _rows(path):
        totals[int(size)] += CALLS.get(kernel, LAYERS) * float(microseconds)
    return Grid(totals.items())


def _scaled(grid, size):
    """Past the last measurement the device only computes, so its time is in proportion."""
    return grid(min(size, grid.keys[-1])) * max(1, size / grid.keys[-1])
