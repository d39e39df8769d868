"""Prometheus puts a zero at a series' start time, and rates count the first samples only if that is near."""

from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.producer import StoreProducer
from otel_llm_inference.schema import metric


def test_a_series_starts_at_the_export_before_its_first_and_keeps_that_start():
    store = Metrics()
    producer = StoreProducer(lambda: store)

    def export():
        [scope] = producer.produce()
        return {each.name: each.data.data_points[0] for each in scope.metrics}

    before = export()[metric.DROPPED.name]
    store.record(metric.COMPILE_DURATION, (), 1.0)
    for points in export(), export():
        assert points[metric.COMPILE_DURATION.name].start_time_unix_nano == before.time_unix_nano
        assert points[metric.DROPPED.name].start_time_unix_nano == store.start_time
