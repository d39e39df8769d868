"""The most KV blocks in use in each interval, with a shared block counted once.

An engine's count is recorded only about twice a second, and after a preemption has made room. Between those readings
it is estimated from the requests' own records, which keep their peaks but cannot say which blocks are the same.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter

from otel_llm_inference.report.model.figures.over_time import INTERVALS
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.telemetry import EngineKey
from otel_llm_inference.report.output.page.holders import Holdings

_Bounds = tuple[int, int]  # the fewest and the most blocks that an engine's requests can have held together


def peaks(recorded: Recorded, held: Holdings, origin: int, length: float) -> list[int] | None:
    readings: defaultdict[EngineKey, list[tuple[float, int]]] = defaultdict(list)
    for nanoseconds, engine, blocks in recorded.pool_readings:
        readings[engine].append(((nanoseconds - origin) / 1e9, blocks))
    if not readings:
        return None
    bounds, total = _bounds(held), [0] * INTERVALS
    times = [*held.times, *(length * (at + 1e-6) / INTERVALS for at in range(INTERVALS))]
    for engine, own in readings.items():
        size = recorded.engines[engine].device_blocks if engine in recorded.engines else None
        is_complete = recorded.census.is_all_traced and engine in bounds
        line = _Line(own, held.times, bounds[engine], is_complete)
        points = [*own, *((time, line.at(time)) for time in times)]
        if size:
            for each in held.shortages:
                if each.engine == engine:
                    points.append((each.time, line.at(each.just_before, size)))
        most = [0] * INTERVALS
        for time, blocks in points:
            if 0 <= time <= length:
                at = min(INTERVALS - 1, int(time / length * INTERVALS))
                most[at] = max(most[at], min(blocks, size or blocks))
        total = [a + b for a, b in zip(total, most, strict=True)]
    return total


class _Line:
    """One engine's blocks in use at any time."""

    def __init__(
        self, readings: Sequence[tuple[float, int]], times: Sequence[float], bounds: list[_Bounds], is_complete: bool
    ) -> None:
        self._readings, self._times, self._bounds, self._is_complete = readings, times, bounds, is_complete

    def at(self, time: float, wanted: int | None = None) -> int:
        """An estimate, or else the nearest figure to `wanted` that the requests' records allow."""
        after = bisect_right(self._readings, time, key=itemgetter(0))
        around = self._readings[max(0, after - 1) : after + 1]
        fewest, most = self._bounds_at(time)
        blocks = _straight(around, time) if wanted is None else wanted
        if self._is_complete:
            bounded = [(when, count, *self._bounds_at(when)) for when, count in around]
            # Blocks that have leaked, or are kept for a transfer, are in the readings and in no request's record.
            unlisted = max(0, min(count - high for _, count, _, high in bounded))
            # How much requests share changes more slowly than how much they hold.
            shares = [
                (when, (count - unlisted - low) / (high - low)) for when, count, low, high in bounded if low < high
            ]
            if wanted is None and (shares or fewest == most):
                blocks = unlisted + fewest + (most - fewest) * (_straight(shares, time) if shares else 0)
            blocks = min(blocks, most + unlisted)
        return max(round(blocks), fewest)

    def _bounds_at(self, time: float) -> _Bounds:
        return self._bounds[max(0, bisect_right(self._times, time) - 1)]


def _straight(points: Sequence[tuple[float, float]], time: float) -> float:
    (start, first), (end, last) = points[0], points[-1]
    return first + (last - first) * (time - start) / (end - start) if start < end else first


def _bounds(held: Holdings) -> defaultdict[EngineKey, list[_Bounds]]:
    """Each engine's, at each of the times. At the fewest, all that may be shared lies within one request's blocks."""
    found: defaultdict[EngineKey, list[_Bounds]] = defaultdict(lambda: [(0, 0)] * len(held.times))
    for at, moment in enumerate(held.device):
        for engine, parts in _own_and_shared(held, moment).items():
            own, shared = zip(*parts, strict=True)
            found[engine][at] = sum(own) + max(shared), sum(own) + sum(shared)
    return found


def _own_and_shared(held: Holdings, moment: Sequence[tuple[int, int]]) -> dict[EngineKey, list[tuple[int, int]]]:
    """For each engine, the blocks that are surely each holder's alone, and those that it may share."""
    by_engine: defaultdict[EngineKey, list[tuple[int, int]]] = defaultdict(list)
    for blocks, place in moment:
        request = held.holders[place]
        peak = request.shared_blocks_peak
        by_engine[request.engine].append((0, blocks) if peak is None or peak >= blocks else (blocks - peak, peak))
    return by_engine
