"""The blocks that one request has held over time."""

from collections.abc import Sequence
from typing import NamedTuple

MOST_POINTS = 48


class Point(NamedTuple):
    time: int
    device: int
    shared: int
    host: int


class Occupancy:
    __slots__ = ("_block_ns", "device_peak", "host_peak", "points", "shared_peak")

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.device_peak = self.shared_peak = self.host_peak = 0
        self._block_ns = 0

    def change(self, time: int, blocks: Sequence[int]) -> None:
        point = Point(time, *blocks)
        if self.points:
            last = self.points[-1]
            if last[1:] == point[1:]:
                return
            self._block_ns += last.device * (time - last.time)
        self.device_peak = max(self.device_peak, point.device)
        self.shared_peak = max(self.shared_peak, point.shared)
        self.host_peak = max(self.host_peak, point.host)
        self.points.append(point)
        if len(self.points) >= MOST_POINTS:
            self._thin()

    def block_seconds(self, until: int) -> float:
        since_last = self.points[-1].device * max(0, until - self.points[-1].time) if self.points else 0
        return (self._block_ns + since_last) / 1e9

    def _thin(self) -> None:
        """Keep the ends, the peaks, and then the points whose loss would change the chart's area most."""
        points = self.points
        indexes = range(len(points))
        kept = {
            0,
            len(points) - 1,
            max(indexes, key=lambda at: points[at].device),
            max(indexes, key=lambda at: points[at].host),
        }

        def area(at: int) -> int:
            before, point, after = points[at - 1 : at + 2]
            return (abs(point.device - before.device) + abs(point.host - before.host)) * (after.time - before.time)

        # At most one of each neighbouring pair goes, so that steady growth is thinned evenly.
        pairs = [(at, at + 1) for at in range(1, len(points) - 2, 2)]
        weaker = [min(pair, key=area) for pair in pairs]
        dropped = set(sorted((at for at in weaker if at not in kept), key=area)[: MOST_POINTS // 4])
        self.points = [point for at, point in enumerate(points) if at not in dropped]
