"""The deltas that arrive add up to the total, whatever became of the others."""

import math
import threading

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, MetricExportResult

from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.periodic_reader import periodic_reader
from otel_llm_inference.schema import metric


class FailsOnce(ConsoleMetricExporter):
    def __init__(self, fail):
        super().__init__()
        self.failures, self.arrived = [fail], []

    def export(self, data, **_):
        if self.failures:
            return self.failures.pop()()
        [[scope]] = (each.scope_metrics for each in data.resource_metrics)
        [tokens] = (each for each in scope.metrics if each.name == metric.TOKENS.name)
        self.arrived += [point.value for point in tokens.data.data_points]
        return MetricExportResult.SUCCESS


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "delta")
    store = Metrics()
    store.add(metric.TOKENS, (), 5)
    return store


def flush_of(store, exporter):
    return MeterProvider([periodic_reader(store, exporter, math.inf)], shutdown_on_exit=False).force_flush


@pytest.mark.parametrize(
    ("fail", "arrived"),
    [(lambda: MetricExportResult.FAILURE, [5, 2, 2]), (lambda: 1 / 0, [7, 2])],
    ids=["may have arrived, so is sent unchanged", "raises, so is part of the next"],
)
def test_after_a_failed_export(store, fail, arrived):
    flush = flush_of(store, exporter := FailsOnce(fail))
    for _ in range(3):
        flush()
        store.add(metric.TOKENS, (), 2)
    assert exporter.arrived == arrived


def test_when_a_flush_begins_during_an_export_that_then_fails(store):
    def fail_after_the_flush_has_begun():
        store.add(metric.TOKENS, (), 2)
        second.start()
        second.join(0.2)  # it cannot end before this export has
        raise OSError

    flush = flush_of(store, exporter := FailsOnce(fail_after_the_flush_has_begun))
    second = threading.Thread(target=flush)
    flush()
    second.join()
    flush()
    assert exporter.arrived == [7, 0]
