import gc
import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from harness import soundness
from harness.telemetry import Telemetry
from otel_llm_inference import engines, launch
from otel_llm_inference.engines.transformers import generation, tables
from otel_llm_inference.patching import guard
from otel_llm_inference.reporter.follower import Follower
from otel_llm_inference.reporter.metrics import Metrics
from otel_llm_inference.reporter.producer import StoreProducer
from otel_llm_inference.reporter.spans import Spans
from otel_llm_inference.reporter.translator import Translator
from otel_llm_inference.settings import Settings

sys.path.insert(0, str(Path(__file__).parents[1] / "rig"))
gc.disable()  # while the tests import torch


class Reporter:
    """The real reporter on the real journal, which it reads only when the test says so."""

    def __init__(self, folder, settings):
        self._store, self._sent, self._tracers = (
            Metrics(),
            InMemorySpanExporter(),
            TracerProvider(shutdown_on_exit=False),
        )
        self._tracers.add_span_processor(SimpleSpanProcessor(self._sent))
        self.translator = Translator(settings, Spans(self._tracers), self._store)
        self.follower = Follower(Path(folder), self.translator)
        self._seen = Telemetry()

    def read(self):
        self.follower.poll(hold_back=0)
        self._seen.add_spans(encode_spans(self._sent.get_finished_spans()))
        self._sent.clear()
        self._seen.exports.clear()
        scopes = StoreProducer(lambda: self._store).produce()
        self._seen.add_metrics(encode_metrics(MetricsData([ResourceMetrics(self._tracers.resource, scopes, "")])))
        return self._seen


@pytest.fixture(scope="session", autouse=True)
def quick_collections():
    """The engine collects garbage whenever it stops, which takes half a second with torch's objects in it."""
    gc.freeze()
    gc.enable()


@pytest.fixture
def reporter():
    settings = Settings(top_requests=100, step_spans="all", journal_megabytes=1)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, {launch.FOLDER_VARIABLE: folder}),
        patch.object(tables, "FILL_SECONDS", 0),
        patch.object(generation, "MEASURE_NANOSECONDS", 0),
    ):
        launch.configure(settings, None, None)
        engines.install()
        made = Reporter(folder, settings)
        try:
            yield made
            assert {name: state for name, state in guard.states().items() if state != "active"} == {}
            soundness.check_schema(made.read())
            assert made.read().total("dropped", {"dropped.reason": "error"}) == 0
        finally:
            engines.uninstall()
            launch.leave()
            made.follower.finish()
