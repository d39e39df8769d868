"""A reporter writes into the recording, the rest comes through the receiver, and nothing is there twice."""

import json
import stat
import sys
from collections import Counter

import pytest
from google.protobuf import json_format

from e2e.recording.running import THROUGH_THE_RECEIVER, run
from otel_llm_inference.recording import otlp_json
from otel_llm_inference.report.load import reading
from support.launching import PROGRAMS
from support.recordings import exports, lines, spans
from unit.report.reporting import data, section

pytestmark = pytest.mark.engine
TOY = [sys.executable, str(PROGRAMS / "toy_engine.py")]
WITH_ITS_OWN_SPAN = """
from opentelemetry import trace
with trace.get_tracer("app").start_as_current_span("own"): serve()
"""
CALLERS_PROVIDERS = f"""
import runpy, sys
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
from otel_llm_inference import LLMInferenceInstrumentor
tracers = TracerProvider(shutdown_on_exit=False)
tracers.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
LLMInferenceInstrumentor().instrument(tracer_provider=tracers)
runpy.run_path({TOY[1]!r}, run_name="__main__")
"""
NOT_BY_THE_LAUNCHER = ["env", "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS=*", sys.executable, "-c", CALLERS_PROVIDERS]
ROUTES = {
    "a process": (TOY, True),
    "a thread": (["env", "OTEL_LLM_INFERENCE_REPORTER=thread", *TOY], True),
    "cannot see the folder": ([*THROUGH_THE_RECEIVER, *TOY], False),
    "the caller's providers": (NOT_BY_THE_LAUNCHER, False),
}


@pytest.mark.parametrize(("command", "is_stored"), ROUTES.values(), ids=ROUTES)
def test_every_span_is_recorded_once(tmp_path, command, is_stored):
    # The program leaves the folder that --out is relative to before its reporter starts.
    result = run(tmp_path, "--out", "out", "--", "env", "--chdir=/", *command, WITH_ITS_OWN_SPAN)
    out = tmp_path / "out"
    assert "Cut short" not in result.stderr
    assert bool([*out.glob("*.sqlite")]) == is_stored
    assert any("llm_inference.startup" in file.read_text() for file in out.glob("traces-*")) != is_stored
    names = Counter(span["name"].removeprefix("llm_inference.") for span in spans(out))
    assert [names[name] for name in ("own", "startup", "request")] == [1, 1, 3]
    assert data(out)["totals"] == {"requests": 3, "steps": 20, "preemptions": 0}
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()} == {0o600}
    assert not [*tmp_path.glob("*/history")]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """One launch that writes into the recording, and one that sends to the receiver."""
    folder, toy = tmp_path_factory.mktemp("both"), " ".join(TOY)
    script = f"""{toy} 'serve()'; {" ".join(THROUGH_THE_RECEIVER)} {toy} 'serve("xy")'; exit 3"""
    assert "out" in section(run(folder, "--out", "out", "sh", "-c", script).stderr, "Recording")
    return folder / "out"


def test_both_routes_make_one_run(both):
    assert [each["id"] for each in data(both)["requests"]] == [*"abcxy"]
    assert reading.read([both]).run_count == 1


def test_the_saved_otlp_reports_as_the_recording_does(both, tmp_path):
    (saved := tmp_path / "saved.jsonl").write_text("".join(lines(both)))
    found = data(saved)
    assert [each["name"] for each in found["findings"]] == ["failed-command"]
    assert found == data(both)


def without_ids(value):
    """Protobuf's parser takes ids in base64, where OTLP/JSON has hex."""
    if isinstance(value, dict):
        for field, digits in ("traceId", 32), ("spanId", 16), ("parentSpanId", 16):
            assert field not in value or len(bytes.fromhex(value.pop(field))) * 2 == digits
        return {key: without_ids(each) for key, each in value.items()}
    return [*map(without_ids, value)] if isinstance(value, list) else value


@pytest.mark.parametrize("signal", ["traces", "metrics"])
def test_protobufs_own_parser_accepts_the_saved_otlp(both, signal):
    kind = otlp_json.SIGNALS[signal]
    parsed = [json_format.Parse(json.dumps(without_ids(each)), kind()) for each in exports(both, signal)]
    assert parsed
    assert all(each.ByteSize() for each in parsed)
