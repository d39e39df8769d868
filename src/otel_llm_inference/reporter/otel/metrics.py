"""Our metrics' values. They are kept here because the SDK costs too much a sample and never forgets a series."""

import math
import os
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from otel_llm_inference.capture.wall_clock import WallClock
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.log import logger
from otel_llm_inference.schema import attr, metric, registry
from otel_llm_inference.schema.registry import Metric
from otel_llm_inference.state.engine import Labels

Reading = tuple[Metric, Labels, float]
_MAX_WINDOWS = 64  # two minutes of the history's snapshots, between two exports of deltas
_LIMIT = 2**63
_warned: set[str] = set()


@dataclass(slots=True)
class Distribution:
    """One series of a histogram."""

    bounds: tuple[float, ...]
    counts: list[int]
    total: float = 0
    lowest: float = math.inf  # since the last snapshot, as is the highest
    highest: float = -math.inf
    exemplars: dict[int, tuple[float, int, SpanIds]] = field(default_factory=dict)  # the last of each bucket
    # The lowest and highest between each two snapshots, by the number of samples before them. A delta needs its own.
    windows: dict[int, tuple[float, float]] = field(default_factory=dict)
    in_windows: int = 0

    def snapshot(self) -> "Distribution":
        if self.lowest <= self.highest:
            self.windows[self.in_windows] = self.lowest, self.highest
            self.lowest, self.highest, self.in_windows = math.inf, -math.inf, sum(self.counts)
        if len(self.windows) > _MAX_WINDOWS:
            first, second, *_ = self.windows
            both = *self.windows[first], *self.windows.pop(second)
            self.windows[first] = min(both), max(both)
        extremes, copies = (self.lowest, self.highest), (self.exemplars.copy(), self.windows.copy())
        return Distribution(self.bounds, self.counts.copy(), self.total, *extremes, *copies, self.in_windows)

    def extremes_after(self, samples: int) -> tuple[float, float] | tuple[None, None]:
        if samples not in self.windows:
            return None, None
        values = [value for before, window in self.windows.items() if before >= samples for value in window]
        return min(values), max(values)


Snapshot = dict[Metric, dict[Labels, float | Distribution]]


_LATENCIES = (
    metric.TIME_TO_FIRST_TOKEN,
    metric.FINE_TIME_PER_OUTPUT_TOKEN,
    metric.INTER_TOKEN_LATENCY,
    metric.REQUEST_DURATION,
    metric.REQUEST_LATENCY,
)
_FINE_BOUNDS = tuple(float(f"{0.0005 * 1.04**power:.3g}") for power in range(370))  # up to 16 minutes

# For each metric of each engine. A histogram's series is some twenty in a time series database.
MAX_COUNTER_SERIES, MAX_HISTOGRAM_SERIES = 512, 64
# A program chooses the values of these, so nothing else bounds their number.
_OPEN_LABELS = frozenset({attr.ERROR_TYPE, attr.PROVIDER, attr.BUCKET_FAMILY, attr.BUCKET_SHAPE})


def index_in(labels: Labels) -> int | None:
    """The index of the engine that a series is about."""
    return next((int(value) for key, value in labels if key == attr.ENGINE_INDEX), None)


class Metrics:
    """The current value of every series."""

    def __init__(self, is_fine: bool = False) -> None:
        """`is_fine`: latencies get buckets 4% apart, which cost a recording little and a time series database much."""
        self._bounds = {each: tuple(sorted({*each.buckets, *_FINE_BOUNDS})) for each in _LATENCIES if is_fine}
        self.clock = WallClock()
        self.start_time, self._epoch = self.clock.steady(), self.clock.steady(0)
        # The exporter holds this while it works, so that a snapshot shows one moment.
        self.lock = threading.RLock()
        self.on_record: list[Callable[[Metric, Labels, float, SpanIds | None], None]] = []
        self._pid = os.getpid()
        self._sums: dict[tuple[Metric, Labels], float] = {}
        self._distributions: dict[tuple[Metric, Labels], Distribution] = {}
        self._series_counts: Counter[tuple[Metric, int | None]] = Counter()
        # It rises when an engine's totals become final. Each reader notes the last one that it knows to have arrived.
        self.revision = 0
        self.delivered: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._observers: list[Callable[[], Iterable[Reading]]] = []
        for reason in registry.ATTRIBUTES[attr.DROP_REASON].values:
            if not reason.startswith("recording_"):
                self.dropped(reason, 0)
        self.has_ended = False
        self.observe(lambda: [(metric.END_MARK, ((attr.END_OF, "reporter"),), int(self.has_ended))])

    def add(self, counter: Metric, labels: Labels, amount: float = 1) -> None:
        if (total := self._sums.get((counter, labels))) is None:
            labels = self._admit(counter, labels, MAX_COUNTER_SERIES)
            total = self._sums.get((counter, labels), 0)
        self._sums[counter, labels] = total + amount

    def bounds_of(self, histogram: Metric) -> tuple[float, ...]:
        return self._bounds.get(histogram, histogram.buckets)

    def dropped(self, reason: str, count: int = 1) -> None:
        with self.lock:
            self.add(metric.DROPPED, ((attr.DROP_REASON, reason),), count)

    def record(
        self, histogram: Metric, labels: Labels, value: float, trace: SpanIds | None = None, times: int = 1
    ) -> None:
        found = self._distributions.get((histogram, labels))
        if found is None:
            labels = self._admit(histogram, labels, MAX_HISTOGRAM_SERIES)
            found = self._distributions.get((histogram, labels))
        if found is None:
            bounds = self.bounds_of(histogram)
            found = self._distributions[histogram, labels] = Distribution(bounds, [0] * (len(bounds) + 1))
        bucket = bisect_left(found.bounds, value)
        found.counts[bucket] += times
        found.total += value * times
        if value < found.lowest:
            found.lowest = value
        if value > found.highest:
            found.highest = value
        if trace is not None:
            coarse = bucket if found.bounds is histogram.buckets else bisect_left(histogram.buckets, value)
            found.exemplars[coarse] = value, self._epoch + time.monotonic_ns(), trace
        for listener in self.on_record:
            listener(histogram, labels, value, trace)

    def _admit(self, metric: Metric, labels: Labels, limit: int) -> Labels:
        """The labels for a new series. Past the limit, those that a program chooses become `other`."""
        key = metric, index_in(labels)
        if self._series_counts[key] < limit:
            self._series_counts[key] += 1
            return labels
        return tuple((name, attr.OTHER if name in _OPEN_LABELS else value) for name, value in labels)

    def is_delivered(self, revision: int) -> bool:
        return all(each >= revision for each in self.delivered.values())

    def drop(self, indexes: Container[int | None]) -> None:
        """End the series of these engines."""
        self._sums = {key: each for key, each in self._sums.items() if index_in(key[1]) not in indexes}
        self._distributions = {
            key: each for key, each in self._distributions.items() if index_in(key[1]) not in indexes
        }
        self._series_counts = Counter({key: each for key, each in self._series_counts.items() if key[1] not in indexes})

    def restart(self) -> None:
        self._series_counts = Counter((counter, index_in(labels)) for counter, labels in self._sums)
        self._sums = {key: type(total)() for key, total in self._sums.items()}
        self._distributions.clear()

    def observe(self, observer: Callable[[], Iterable[Reading]]) -> None:
        """The observer is asked at each export. A series that it stops giving is gone."""
        self._observers.append(observer)

    def snapshot(self) -> Snapshot:
        values: Snapshot = {}
        if os.getpid() != self._pid:
            return values  # a forked child must not export its parent's counts again
        with self.lock:
            for (counter, labels), total in self._sums.items():
                values.setdefault(counter, {})[labels] = total
            for (histogram, labels), found in self._distributions.items():
                values.setdefault(histogram, {})[labels] = found.snapshot()
            for observer in self._observers:
                for observed, labels, value in observer():
                    series = values.setdefault(observed, {})
                    # The lanes of one engine have the same labels, and each has its part of a total.
                    rest = series.get(labels) if observed.kind != "gauge" else None
                    series[labels] = value + rest if isinstance(rest, int | float) else value
        return values


def is_exportable(metric: Metric, value: float) -> bool:
    """One number that OTLP cannot carry would fail the whole export, and every later one while it lasts."""
    if -_LIMIT <= value < _LIMIT:  # which no NaN is
        return True
    if metric.name not in _warned:
        _warned.add(metric.name)
        logger.warning("%s has a value that does not fit in 64 bits. Such values are left out.", metric.name)
    return False
