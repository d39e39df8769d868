"""Pushes our metrics to an exporter, so that a delta which did not arrive is part of the next one."""

import threading
from typing import Any

from opentelemetry.sdk.metrics.export import MetricExportResult, MetricReader, PeriodicExportingMetricReader

from otel_llm_inference.exporter.metrics import Metrics
from otel_llm_inference.exporter.producer import StoreProducer


def periodic_reader(store: Metrics, exporter: Any, interval_millis: float) -> MetricReader:
    producer, export = StoreProducer(lambda: store), exporter.export

    def export_or_take_back(*arguments: Any, **options: Any) -> Any:
        result = MetricExportResult.FAILURE
        try:
            return (result := export(*arguments, **options))
        finally:
            if result is MetricExportResult.FAILURE:
                producer.take_back()

    exporter.export = export_or_take_back
    reader = PeriodicExportingMetricReader(exporter, interval_millis, metric_producers=[producer])
    collect, turn = reader.collect, threading.Lock()

    def collect_in_turn(*arguments: Any, **options: Any) -> None:
        """The SDK locks only the export, so a flush would take its delta from points that may yet fail to arrive."""
        with turn:
            collect(*arguments, **options)

    reader.collect = collect_in_turn  # type: ignore[method-assign, misc]
    return reader
