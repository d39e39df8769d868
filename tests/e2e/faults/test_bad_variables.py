"""With bad standard variables the reporter and the program's own SDK go on, and the log has one line for each."""

import socket

import pytest

from support.launching import PROGRAMS, Launch, run_script

pytestmark = pytest.mark.engine

SECRET = "hunter2"
BAD = {
    "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "9999",
    "OTEL_SPAN_EVENT_COUNT_LIMIT": "many",
    "OTEL_METRIC_EXPORT_TIMEOUT": "0",
    "OTEL_METRICS_EXEMPLAR_FILTER": "some",
    "OTEL_LOGS_EXPORTER": "absent",
    "OTEL_RESOURCE_ATTRIBUTES": f"team=a,{SECRET}",
    "OTEL_EXPORTER_OTLP_TIMEOUT": "nan",
    "OTEL_EXPORTER_OTLP_COMPRESSION": "zip",
    "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "some",
    "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization: Bearer {SECRET}",
    "OTEL_EXPORTER_OTLP_METRICS_HEADERS": f"key={SECRET}%0A1",
}
LEFT_TO_THE_SDK = {
    "OTEL_TRACES_SAMPLER": "traceidratio",
    "OTEL_TRACES_SAMPLER_ARG": "2",
    "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": "absent",
    "OTEL_SDK_DISABLED": "maybe",
}
TRAFFIC = """
import subprocess
from opentelemetry import trace
for number in range(20):
    serve([str(number)])
    trace.get_tracer("app").start_span("mine", attributes={"long": "x" * 500}).end()
subprocess.run([sys.executable, "-c", "pass"])
"""
OWN_PROVIDER = """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
from otel_llm_inference import Engine, LLMInferenceInstrumentor
provider = TracerProvider()
provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
LLMInferenceInstrumentor().instrument(tracer_provider=provider)
engine = Engine("toy", model="m" * 500)
for name in map(str, range(20)):
    engine.add_request(name, prompt_tokens=5)
    engine.finish_request(name)
LLMInferenceInstrumentor().uninstrument()
"""


def serve(folder, variables, launcher=True, healthy=True):
    command = ["python", PROGRAMS / "toy_engine.py", TRAFFIC]
    if not launcher:
        start = "import otel_llm_inference as ours, runpy, sys; ours.LLMInferenceInstrumentor().instrument(); "
        command[1:1] = ["-c", start + "runpy.run_path(sys.argv.pop(1), run_name='__main__')"]
    return Launch(folder, command, variables=variables, launcher=launcher).finish(healthy=healthy)


def remarks(run):
    return [line for line in run.output.splitlines() if not line.startswith(("RESULT", "INFO"))]


@pytest.mark.parametrize("launcher", [True, False])
@pytest.mark.parametrize("reporter", ["process", "thread"])
def test_each_gets_one_line_and_all_is_still_sent(tmp_path, reporter, launcher):
    run = serve(tmp_path, BAD | {"OTEL_LLM_INFERENCE_REPORTER": reporter}, launcher)
    named = [line.partition("] ")[2].replace("=", " ").partition(" ")[0] for line in remarks(run)]
    assert sorted(named) == sorted(BAD), run.output
    assert SECRET not in run.output
    assert (len(run.telemetry.spans("request")), len(run.telemetry.spans("mine"))) == (20, 20 * launcher)
    assert run.telemetry.spans("request")[0].resource["team"] == "a"
    assert run.telemetry.exports


@pytest.mark.parametrize("reporter", ["process", "thread"])
def test_all_is_still_sent_with_values_that_are_left_to_the_sdk(tmp_path, reporter):
    run = serve(tmp_path, LEFT_TO_THE_SDK | {"OTEL_LLM_INFERENCE_REPORTER": reporter})
    assert (len(run.telemetry.spans("request")), len(run.telemetry.spans("mine"))) == (20, 20)
    assert run.telemetry.exports
    assert "not getting through" not in run.output


def test_a_limit_that_cuts_the_programs_spans_gets_one_line(tmp_path):
    run = serve(tmp_path, {"OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": 100})
    assert [span.attributes["long"] for span in run.telemetry.spans("mine")] == ["x" * 100] * 20
    assert len(remarks(run)) == 1, run.output


def test_a_limit_that_cuts_our_spans_in_a_callers_provider_gets_one_line(tmp_path):
    run = run_script(tmp_path, OWN_PROVIDER, variables={"OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": 100}, launcher=False)
    assert ["m" * 100 in span.attributes.values() for span in run.telemetry.spans("request")] == [True] * 20
    assert len(remarks(run)) == 1, run.output


@pytest.mark.parametrize("reporter", ["process", "thread"])
def test_a_failed_export_does_not_quote_the_urls_credentials(tmp_path, reporter):
    with socket.socket() as held:  # ours, and not listening
        held.bind(("127.0.0.1", 0))
        url = f"http://me:{SECRET}@127.0.0.1:{held.getsockname()[1]}/v1/traces?key={SECRET}"
        variables = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": url, "OTEL_LLM_INFERENCE_REPORTER": reporter}
        run = serve(tmp_path, variables, healthy=False)
    assert "not getting through" in run.output
    assert SECRET not in run.output
