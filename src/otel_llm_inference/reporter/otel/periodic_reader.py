"""Pushes our metrics to a collector or an exporter, so that each delta is counted once whatever fails."""

import threading
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    MetricExporter,
    MetricExportResult,
    MetricReader,
    MetricsData,
    PeriodicExportingMetricReader,
)

from otel_llm_inference.log import logger
from otel_llm_inference.reporter.otel import otlp
from otel_llm_inference.reporter.otel.answers import Failure
from otel_llm_inference.reporter.otel.connection import Connection, name_of
from otel_llm_inference.reporter.otel.delivery import (
    EXPORTER_FAILED,
    Attempt,
    Warnings,
    backoff_seconds,
    deliver,
    failure_of,
)
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.producer import StoreProducer


def periodic_reader(store: Metrics, destination: Connection | MetricExporter, interval_millis: float) -> MetricReader:
    return _Reader(store, destination, interval_millis)


class _Sender(MetricExporter):
    """Sends one export at a time, and keeps what is left of it while the collector is unavailable.

    Deltas that were surely not taken become part of the next export. Those that may have been are sent again unchanged,
    before any newer ones: folded into a larger delta, they would be counted twice.
    """

    def __init__(self, store: Metrics, producer: StoreProducer, destination: Connection | MetricExporter) -> None:
        super().__init__()
        self._store, self._producer, self._destination = store, producer, destination
        self._warnings = Warnings("metric point", name_of(destination))
        self._attempts: Iterator[Attempt] = iter(())
        self._points = self._unsent = 0
        self._has_deltas = False
        self._may_have_arrived = False  # some part of the export in hand
        self.outage: Failure | None = None
        self.not_before = 0.0

    def export(self, metrics_data: MetricsData, timeout_millis: float = 10_000, **_: Any) -> MetricExportResult:
        points = otlp.points_of(metrics_data)
        self._points = self._unsent = len(points)
        self._has_deltas, self._may_have_arrived = any(map(_is_delta, points)), False
        if isinstance(self._destination, Connection):
            self._attempts = deliver(points, otlp.encode_points, self._destination.send)
        else:
            self._attempts = _through(self._destination, metrics_data, len(points))
        return MetricExportResult.SUCCESS if self.send_the_rest() else MetricExportResult.FAILURE

    def send_the_rest(self) -> bool:
        """Return whether the way is clear for a new export."""
        if time.monotonic() < self.not_before:
            return False
        self.outage = None
        try:
            for attempt in self._attempts:
                self._note(attempt)
                if attempt.must_retry:
                    return False
        except Exception as error:
            self._note(Attempt(lost=self._unsent, failure=failure_of(error)))
        return True

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return isinstance(self._destination, Connection) or self._destination.force_flush(timeout_millis)

    def shutdown(self, timeout_millis: float = 30_000, **_: Any) -> None:
        if self.outage:
            logger.warning("The last metrics did not get through: %s. %s", self.outage.cause, self.outage.fix)
        self._destination.shutdown()

    def _note(self, attempt: Attempt) -> None:
        self._unsent -= attempt.accepted + attempt.lost
        if (failure := attempt.failure) and attempt.must_retry:
            self.outage, self.not_before = failure, time.monotonic() + failure.retry_seconds
            if not self._has_deltas and self._unsent == self._points:  # newer totals say all that these do
                self._attempts = iter(())
                self._producer.take_back()
        self._may_have_arrived |= bool(attempt.accepted or attempt.must_retry or (failure and failure.may_have_arrived))
        # An export that was refused whole loses nothing, as the next says all that it did. Only deltas that may have
        # arrived cannot be said again.
        if attempt.lost == self._points and not (self._has_deltas and self._may_have_arrived):
            attempt = attempt._replace(lost=0)
        self._warnings.about(attempt)
        self._store.dropped("metrics_refused", attempt.lost)
        if not self._unsent and not self._may_have_arrived:
            self._producer.take_back()


class _Reader(PeriodicExportingMetricReader):
    """A metric reader that exports at an interval."""

    def __init__(self, store: Metrics, destination: Connection | MetricExporter, interval_millis: float) -> None:
        producer = StoreProducer(lambda: store)
        self._sender = _Sender(store, producer, destination)
        # The SDK locks only the export, so a flush would take its delta from points that may yet be taken back.
        self._turn = threading.Lock()
        self._retry_until = 0.0  # before shutdown, the next export is the retry
        super().__init__(self._sender, interval_millis, metric_producers=[producer])

    def collect(self, timeout_millis: float = 10_000) -> None:  # type: ignore[misc]
        with self._turn:
            for failures in count(1):
                if self._sender.send_the_rest():
                    super().collect(timeout_millis)
                wait = max(backoff_seconds(failures), self._sender.not_before - time.monotonic())
                if self._sender.outage is None or time.monotonic() + wait > self._retry_until:
                    return
                time.sleep(wait)

    def shutdown(self, timeout_millis: float = 30_000, **options: Any) -> None:
        self._retry_until = time.monotonic() + timeout_millis / 1000
        super().shutdown(timeout_millis, **options)


def _is_delta(point: otlp.Point) -> bool:
    return getattr(point.metric.data, "aggregation_temporality", None) is AggregationTemporality.DELTA


def _through(exporter: MetricExporter, data: MetricsData, points: int) -> Iterator[Attempt]:
    """Such an exporter does not say why it failed, so the points may have arrived."""
    while exporter.export(data) is MetricExportResult.FAILURE:
        yield Attempt(failure=EXPORTER_FAILED._replace(kind="unavailable"))
    yield Attempt(accepted=points)
