"""The metrics of a window, from the running totals in its chunks and in the chunk before them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from otel_llm_inference.report.load import otlp
from otel_llm_inference.schema import registry
from otel_llm_inference.store.contents import Labels, Series

_Key = tuple[str, Labels]
_COUNTED = {name for name, each in registry.METRICS.items() if each.kind in ("counter", "histogram")}


@dataclass(slots=True)
class _Gain:
    """What one series gained in the window."""

    value: float = 0
    buckets: dict[int, int] = field(default_factory=dict)
    extremes: list[float] = field(default_factory=list)

    def add(self, series: Series, sign: int) -> None:
        self.value += sign * series.value
        for at, count in series.buckets.items():
            self.buckets[at] = self.buckets.get(at, 0) + sign * count


class Gains:
    """The counters and histograms of one reporter. Give it the chunks' series in order."""

    def __init__(self, baseline: Sequence[Series]) -> None:
        self._last = {(each.metric, each.labels): each for each in baseline if each.metric in _COUNTED}
        self._gains: dict[_Key, _Gain] = {}
        self.has_all_extremes = True
        for key, each in self._last.items():
            self._gain(key).add(each, -1)

    def _gain(self, key: _Key) -> _Gain:
        return self._gains.get(key) or self._gains.setdefault(key, _Gain())

    def add(self, all_series: Sequence[Series]) -> list[Series]:
        """Returns the gauges."""
        now, gauges = {}, []
        for each in all_series:
            if each.metric not in _COUNTED:
                gauges.append(each)
                continue
            now[key := (each.metric, each.labels)] = each
            if (before := self._last.pop(key, None)) and each.value < before.value:  # it began again from 0
                self._gain(key).add(before, 1)
            if each.extremes:
                self._gain(key).extremes += each.extremes
        for key, each in self._last.items():  # these have ended
            self._gain(key).add(each, 1)
        self._last = now
        return gauges

    def points(
        self, bounds: Mapping[str, tuple[float, ...]], point: Callable[..., otlp.Point]
    ) -> Iterator[tuple[str, Labels, otlp.Point]]:
        self.add(())
        for (name, labels), gain in self._gains.items():
            value = max(0, gain.value)  # a sum of floats can end just below 0
            if name not in bounds:
                yield name, labels, point(as_double=value)
                continue
            counts = tuple([max(0, gain.buckets.get(at, 0)) for at in range(len(bounds[name]) + 1)])
            extremes = gain.extremes if self.has_all_extremes else []
            figures = {"min": min(extremes, default=None), "max": max(extremes, default=None), "count": sum(counts)}
            yield name, labels, point(sum=value, bucket_counts=counts, explicit_bounds=bounds[name], **figures)
