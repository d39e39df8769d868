"""Feeds facts straight to the translator, on a clock of the test's own."""

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from harness import soundness
from harness.telemetry import Telemetry
from otel_llm_inference import facts
from otel_llm_inference.reporter.metrics import Metrics
from otel_llm_inference.reporter.producer import StoreProducer
from otel_llm_inference.reporter.spans import Spans
from otel_llm_inference.reporter.translator import Translator
from otel_llm_inference.settings import Settings

ENGINE = "engine"


class Translation:
    def __init__(self, **settings):
        self.now = 10**12
        self.steps = 0
        self._exporter, self._tracers, self._store = InMemorySpanExporter(), TracerProvider(), Metrics()
        self._tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.translator = Translator(Settings(**settings), Spans(self._tracers), self._store)
        self.feed(facts.EngineSeen(ENGINE, ENGINE, "toy", "1", "model"))

    def feed(self, *told, pid=1):
        for fact in told:
            self.translator.feed(fact, self.now, pid)

    def wait(self, seconds):
        self.now += round(seconds * 1e9)
        self.translator.tick(self.now)

    def arrive(self, *requests):
        for request in requests:
            self.feed(facts.RequestQueued(ENGINE, request, "text_completion", 10, None))
            self.feed(facts.RequestAdmitted(ENGINE, request, self.steps + 1, 0))

    def step(self, size, seconds=0.01, joined=(), left=()):
        self.steps, start = self.steps + 1, self.now
        self.feed(facts.StepScheduled(ENGINE, self.steps, size, joined, left, 0, size))
        self.wait(seconds)
        self.feed(facts.StepExecuted(ENGINE, self.steps, 0, start, self.now, None))
        self.feed(facts.StepCompleted(ENGINE, self.steps, joined, left, size))

    def read(self):
        telemetry = Telemetry()
        telemetry.add_spans(encode_spans(self._exporter.get_finished_spans()))
        scopes = StoreProducer(lambda: self._store).produce()
        telemetry.add_metrics(encode_metrics(MetricsData([ResourceMetrics(self._tracers.resource, scopes, "")])))
        soundness.check_schema(telemetry)
        assert telemetry.total("dropped", {"dropped.reason": "error"}) == 0
        return telemetry
