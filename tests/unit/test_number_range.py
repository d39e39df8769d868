"""A number that OTLP cannot carry costs its own point and no other."""

import math

import pytest
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, MetricsData, ResourceMetrics

from otel_llm_inference.ids import SpanIds
from otel_llm_inference.reporter.otel import metrics
from otel_llm_inference.reporter.otel.instruments import mirror_on_instruments
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.producer import StoreProducer
from otel_llm_inference.schema import attr, metric
from support.in_memory import RESOURCE
from support.telemetry import Telemetry

GOOD, BAD = ((attr.TIER, "device"),), ((attr.TIER, "host"),)


def through_the_producer(store):
    producer = StoreProducer(lambda: store)
    return lambda: MetricsData([ResourceMetrics(RESOURCE, producer.produce(), "")])


def through_instruments(store):
    mirror_on_instruments(store, MeterProvider([reader := InMemoryMetricReader()]))
    return reader.get_metrics_data


@pytest.mark.parametrize("route", [through_the_producer, through_instruments])
@pytest.mark.parametrize("number", [2**63, -(2**70), 10**400, math.inf, math.nan], ids=lambda it: str(it)[:20])
def test_the_other_points_are_exported(route, number, caplog, monkeypatch):
    monkeypatch.setattr(metrics, "_warned", set())
    collect = route(store := Metrics())
    for labels, value in (BAD, number), (GOOD, 7):
        store.add(metric.TOKENS, labels, value)
        store.observe(lambda labels=labels, value=value: [(metric.KV_LIMIT, labels, value)])
        store.record(metric.STEP_DURATION, labels, value, SpanIds(1, 2))
    for _ in range(2):
        (seen := Telemetry()).add_metrics(encode_metrics(collect()))
        assert [point.value for point in seen.points("tokens") + seen.points("kv_cache.limit")] == [7, 7]
        assert seen.samples("step.duration") == 1
    named = [record.getMessage().split()[0] for record in caplog.records]
    assert sorted(named) == sorted(each.name for each in (metric.TOKENS, metric.KV_LIMIT, metric.STEP_DURATION))
