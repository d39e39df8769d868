"""The blocks that one request has held over time."""

from msgspec import Struct

Holding = tuple[int, int, int]  # device, shared and host blocks
MAX_POINTS = 48


class Occupancy(Struct, gc=False):
    """One request's blocks over time: the peaks and the area exactly, and a few dozen points for a chart."""

    times: list[int] = []
    holdings: list[Holding] = []
    device_peak: int = 0
    shared_peak: int = 0
    host_peak: int = 0
    _block_ns: int = 0

    def change(self, time: int, holding: Holding) -> None:
        if self.times:
            if (last := self.holdings[-1]) == holding:
                return
            self._block_ns += last[0] * (time - self.times[-1])
        device, shared, host = holding
        if device > self.device_peak:
            self.device_peak = device
        if shared > self.shared_peak:
            self.shared_peak = shared
        if host > self.host_peak:
            self.host_peak = host
        self.times.append(time)
        self.holdings.append(holding)
        if len(self.times) >= MAX_POINTS:
            self._thin()

    def block_seconds(self, until: int) -> float:
        since_last = self.holdings[-1][0] * max(0, until - self.times[-1]) if self.times else 0
        return (self._block_ns + since_last) / 1e9

    def _thin(self) -> None:
        """Keep the ends, the peaks, and then the points whose loss would change the chart's area most."""
        times, count = self.times, len(self.times)
        device, _, host = zip(*self.holdings, strict=True)
        kept = {0, count - 1, device.index(max(device)), host.index(max(host))}

        def area(at: int) -> int:
            height: int = abs(device[at] - device[at - 1]) + abs(host[at] - host[at - 1])
            return height * (times[at + 1] - times[at - 1])

        # At most one of each neighbouring pair goes, so that steady growth is thinned evenly.
        weaker = [min(at, at + 1, key=area) for at in range(1, count - 2, 2)]
        for at in sorted(sorted((at for at in weaker if at not in kept), key=area)[: MAX_POINTS // 4], reverse=True):
            del times[at], self.holdings[at]
