"""The real exporter in the test's own process, with its spans and metrics kept in memory."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import sampling

from otel_llm_inference import launch
from otel_llm_inference.capture.scheduler import scheduling
from otel_llm_inference.journal import layout
from otel_llm_inference.journal.folder import Journals
from otel_llm_inference.journal.writer import JournalWriter
from otel_llm_inference.launch.reporter import InThread
from otel_llm_inference.reporter.follower import Follower
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.otlp import OtlpSink
from otel_llm_inference.reporter.otel.producer import StoreProducer
from otel_llm_inference.reporter.otel.sdk_spans import readable
from otel_llm_inference.reporter.otel.span_queue import Batching, SpanQueue
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.signals.exporter import Exporter

RESOURCE = Resource({})


def decoded(spans, epoch):
    return ExportTraceServiceRequest.FromString(OtlpSink(None, RESOURCE).encode(spans, epoch))


class InMemoryReporter:
    """Spans are sent, and any journals in the folder are read, only when the test says so."""

    def __init__(self, settings, folder=None, forensics=None, queued_spans=1 << 20):
        self.store, self._sent = Metrics(), []
        self._queue = SpanQueue(self._keep, self.store, Batching(queued_spans))
        self.exporter = Exporter(settings, Spans([self._queue], sampling.DEFAULT_ON, self.store), self.store, forensics)
        self.follower = folder and Follower(Journals(Path(folder)), self.exporter)

    def _keep(self, spans, epoch):
        self._sent += spans
        self._epoch = epoch
        return True

    def sent(self):
        while self._queue.send_batch():
            pass
        return self._sent

    def sdk_spans(self, name):
        return [readable(span, self._epoch, RESOURCE) for span in self.sent() if span.name == f"llm_inference.{name}"]

    def export_to(self, telemetry):
        if spans := self.sent():
            telemetry.add_spans(decoded(spans, self._epoch))
        scopes = StoreProducer(lambda: self.store).produce()
        telemetry.add_metrics(encode_metrics(MetricsData([ResourceMetrics(RESOURCE, scopes, "")])))


@contextmanager
def journal_here(settings, ring_bytes=1 << 20, measures_fill=True):
    """Turns recording on with no reporter, and yields the journal's writer. The fill is measured always, or once."""
    with tempfile.TemporaryDirectory() as folder, patch.object(scheduling, "FILL_NS", 0 if measures_fill else 10**15):
        launch.configure(settings, InThread(None, (None, None)))
        launch.write_to(writer := JournalWriter(Path(folder), layout.RING_OFFSET + ring_bytes))
        try:
            yield writer
        finally:
            launch.leave()
