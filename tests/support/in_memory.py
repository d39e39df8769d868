"""The real translator in the test's own process, with its spans and metrics kept in memory."""

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_llm_inference.capture.launch.reporter import InThread
from otel_llm_inference.exporter.metrics import Metrics
from otel_llm_inference.exporter.producer import StoreProducer
from otel_llm_inference.exporter.spans import Spans
from otel_llm_inference.exporter.translator import Translator

NO_THREAD = InThread(None, (None, None))


class InMemoryReporter:
    def __init__(self, settings, forensics=None):
        self._store, self._sent = Metrics(), InMemorySpanExporter()
        self._tracers = TracerProvider(shutdown_on_exit=False)
        self._tracers.add_span_processor(SimpleSpanProcessor(self._sent))
        self.translator = Translator(settings, Spans(self._tracers), self._store, forensics)

    def export_to(self, telemetry):
        telemetry.add_spans(encode_spans(self._sent.get_finished_spans()))
        scopes = StoreProducer(lambda: self._store).produce()
        telemetry.add_metrics(encode_metrics(MetricsData([ResourceMetrics(self._tracers.resource, scopes, "")])))
