"""An engine with tracing of its own. The real vLLM with a second collector is in engines/test_vllm_async.py."""

import pytest

from otel_llm_inference.otel_setup import destinations
from support.launching import run_script

SAME_COLLECTOR = """
import os
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from otel_llm_inference.otel_setup import destinations

endpoint = os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] + "/v1/traces"
engines = TracerProvider()
engines.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(endpoint)))
destinations.relay(endpoint, engines.get_tracer("engine"))
trace.get_tracer("engine").start_span("theirs").end()
"""


@pytest.mark.parametrize("exporter", ["otlp", "none"])
def test_a_collector_that_both_name_gets_a_span_once(tmp_path, exporter):
    run = run_script(tmp_path, SAME_COLLECTOR, variables={"OTEL_TRACES_EXPORTER": exporter})
    assert len(run.telemetry.spans("theirs")) == 1


@pytest.mark.parametrize(
    ("theirs", "ours", "is_same"),
    [
        ("grpc://localhost:4317", "http://127.0.0.1:4318", True),
        ("collector:4317", "http://collector:4318/", True),
        ("https://collector/v1/traces", "https://collector:443", True),
        ("jaeger:4317", "http://collector:4318", False),
        ("localhost:14317", "http://localhost:4318", False),
        ("https://gateway/a/v1/traces", "https://gateway/b", False),
    ],
)
def test_endpoints_are_compared_by_collector(theirs, ours, is_same):
    assert destinations.are_one_collector(theirs, ours) == is_same
