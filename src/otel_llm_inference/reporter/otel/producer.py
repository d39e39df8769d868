"""Hands our metrics to an SDK reader as ready-made points."""

import os
import weakref
from collections.abc import Callable, Iterable
from operator import sub

from opentelemetry.sdk.metrics import Exemplar, export
from opentelemetry.sdk.metrics.export import AggregationTemporality

from otel_llm_inference.reporter.otel.metrics import Distribution, Metrics, Snapshot, is_exportable
from otel_llm_inference.reporter.otel.sdk_spans import SCOPE
from otel_llm_inference.schema.metric import CLOCK_STEP
from otel_llm_inference.schema.registry import Metric
from otel_llm_inference.state.engine import Labels


class StoreProducer(export.MetricProducer):
    """The points for one reader, cumulative or as deltas since its last export."""

    def __init__(self, find_store: Callable[[], Metrics | None]) -> None:
        self._find_store = find_store
        preference = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "")
        self._wants_deltas = preference.strip().lower() in ("delta", "lowmemory")
        self._wants_exemplars = os.environ.get("OTEL_METRICS_EXEMPLAR_FILTER", "").strip() != "always_off"
        self._last: Snapshot = {}
        self._last_time = 0  # on the store's steady clock, as are exemplars' times
        self._step = 0  # what the wall clock is ahead of that
        self._store: weakref.ref[Metrics] | None = None
        self._before_last = self._last, self._last_time
        self._starts: dict[tuple[Metric, Labels], int] = {}
        self._produced = self._delivered = 0  # revisions of the store
        if store := find_store():
            store.delivered[self] = 0

    def produce(self, timeout_millis: float = 10_000) -> Iterable[export.ScopeMetrics]:
        store = self._find_store()
        if store is None:
            return []
        self._note_delivery(store)
        if self._store is None or self._store() is not store:
            self._store, self._last, self._starts, self._last_time = weakref.ref(store), {}, {}, store.start_time
        now, snapshot, self._step = store.clock.steady(), store.snapshot(), store.clock.read().step
        if self._step:  # it goes first, so that a reader has it in time even if a collector splits the export
            snapshot = {CLOCK_STEP: {(): self._step / 1e9}, **snapshot}
        # A series starts at the export before its first. A backend that puts a zero there then counts its first
        # values in rates, however long after start-up they come.
        keys = [(each, labels) for each, series in snapshot.items() for labels in series]
        self._starts = {key: self._starts.get(key, self._last_time + self._step) for key in keys}
        metrics = [
            export.Metric(each.name, each.description, each.unit, self._data(each, series, now + self._step))
            for each, series in snapshot.items()
        ]
        metrics = [each for each in metrics if each.data.data_points]
        self._before_last = self._last, self._last_time
        self._last, self._last_time = snapshot, now
        return [export.ScopeMetrics(SCOPE, metrics, "")] if metrics else []

    def take_back(self) -> None:
        """The last points did not arrive, so the next deltas must include them."""
        self._last, self._last_time = self._before_last
        self._produced = self._delivered

    def _note_delivery(self, store: Metrics) -> None:
        """The last points were not taken back, so they have arrived."""
        self._delivered, self._produced = self._produced, store.revision
        with store.lock:
            store.delivered[self] = self._delivered

    def _data(
        self, metric: Metric, series: dict[Labels, float | Distribution], now: int
    ) -> export.Sum | export.Gauge | export.Histogram:
        temporality = AggregationTemporality.CUMULATIVE
        earlier: dict[Labels, float | Distribution] = {}
        as_deltas = self._wants_deltas and metric.kind in ("counter", "histogram")
        if as_deltas:
            temporality, earlier = AggregationTemporality.DELTA, self._last.get(metric, {})
        numbers, distributions = [], []
        for labels, value in series.items():
            before = earlier.get(labels)
            start = self._last_time + self._step if as_deltas else self._starts[metric, labels]
            if isinstance(value, Distribution):
                since = before if isinstance(before, Distribution) else None
                if point := self._distribution(metric, labels, value, since, start, now):
                    distributions.append(point)
            else:
                change = value - before if isinstance(before, int | float) else value
                if is_exportable(metric, change):
                    numbers.append(export.NumberDataPoint(dict(labels), start, now, change))
        if metric.kind == "histogram":
            return export.Histogram(distributions, temporality)
        if metric.kind == "gauge":
            return export.Gauge(numbers)
        return export.Sum(numbers, temporality, is_monotonic=metric.kind == "counter")

    def _distribution(
        self, metric: Metric, labels: Labels, value: Distribution, since: Distribution | None, start: int, now: int
    ) -> export.HistogramDataPoint | None:
        counts = list(map(sub, value.counts, since.counts)) if since else value.counts
        exemplars = [
            Exemplar({}, sample, when + self._step, trace.span_id, trace.trace_id)
            for sample, when, trace in value.exemplars.values()
            if self._wants_exemplars and when >= self._last_time and is_exportable(metric, sample)
        ]
        total = value.total - (since.total if since else 0)
        lowest, highest = value.extremes_after(since.in_windows if since else 0)
        numbers = sum(counts), total, lowest or 0, highest or 0
        if min(counts) < 0 or not all(is_exportable(metric, each) for each in numbers):
            return None
        return export.HistogramDataPoint(
            dict(labels), start, now, sum(counts), total, counts, value.bounds, lowest, highest, exemplars
        )


_offered: Metrics | None = None
_callers_producers: weakref.WeakSet["LLMInferenceMetricProducer"] = weakref.WeakSet()


class LLMInferenceMetricProducer(StoreProducer):
    """For a program that passes its own `meter_provider`: give one to each reader, in `metric_producers`.

    Without it the provider gets every metric but `llm_inference.kv_cache.request.usage`,
    `llm_inference.kv_cache.eviction.idle_time`, `llm_inference.clock.step` and `llm_inference.inter_token_latency`,
    which SDK instruments cannot carry.
    """

    def __init__(self) -> None:
        super().__init__(lambda: _offered)
        _callers_producers.add(self)

    def _note_delivery(self, store: Metrics) -> None:
        """The program's reader does not say whether an export has failed, so no series may end."""


def offer(store: Metrics) -> bool:
    """Make this the store that callers' producers read. Returns whether there are any."""
    global _offered
    _offered = store if _callers_producers else None
    store.delivered.update(dict.fromkeys(_callers_producers, 0))
    return _offered is not None
