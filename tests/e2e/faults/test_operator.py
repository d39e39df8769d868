"""Beside the older SDK that the OpenTelemetry Operator injects, with the toy engine."""

import os
import re
import subprocess

import pytest

from e2e.faults.toy import Toy
from support import operator_sdk
from support.collector import Collector
from support.launching import programs_of
from support.on_the_host import Shell, ids

pytestmark = pytest.mark.engine
WITH_A_SPAN_OF_ITS_OWN = """
from opentelemetry import trace
with trace.get_tracer("program").start_as_current_span("theirs"):
    serve()
"""


@pytest.fixture(scope="module")
def injected(tmp_path_factory):
    return operator_sdk.inject(tmp_path_factory.mktemp("pod"))


def check_both_sdks_sent(run):
    assert "Traceback" not in run.output
    [theirs] = [span for span in run.telemetry.all_spans if span.name == "theirs"]
    assert theirs.resource["telemetry.sdk.version"] == "1.44.0"
    requests = run.telemetry.spans("request")
    assert [span.trace_id for span in requests] == [theirs.trace_id] * 3
    assert requests[0].resource["telemetry.sdk.version"] != "1.44.0"
    assert [point.value for point in run.telemetry.points("tokens", {"token.type": "output"})] == [60]


@pytest.mark.parametrize("launcher", [False, True])
def test_the_engine_keeps_their_sdk_and_the_reporter_sends_with_ours(tmp_path, injected, launcher):
    run = Toy(tmp_path, WITH_A_SPAN_OF_ITS_OWN, injected, launcher=launcher).finish()
    check_both_sdks_sent(run)
    assert run.warnings == []


def test_our_distro_and_configurator_can_be_chosen(tmp_path, injected):
    ours = dict.fromkeys(("OTEL_PYTHON_DISTRO", "OTEL_PYTHON_CONFIGURATOR"), "llm_inference")
    check_both_sdks_sent(Toy(tmp_path, WITH_A_SPAN_OF_ITS_OWN, injected | ours, launcher=False).finish())


def test_a_reporter_thread_becomes_a_process(tmp_path, injected):
    variables = injected | {"OTEL_LLM_INFERENCE_REPORTER": "thread"}
    run = Toy(tmp_path, WITH_A_SPAN_OF_ITS_OWN, variables, launcher=False).finish()
    check_both_sdks_sent(run)
    [warning] = run.warnings
    assert "The reporter runs as a process" in warning


def test_a_shell_in_the_pod_reads_the_history_and_pipes_out_nothing_else(tmp_path, injected):
    """It has the container's variables, so the injected SDK starts in our commands too."""
    run = Toy(tmp_path, "serve()", injected, launcher=False).finish()
    collector = Collector()
    try:
        shell = Shell(run.blackbox, injected | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint})
        assert shell("explain", "a").stdout.startswith(b"a took")
        (saved := tmp_path / "saved.sqlite").write_bytes(shell("save", "--last", "1h", "--out", "-").stdout)
    finally:
        collector.stop()
    assert ids(Shell(run.blackbox).json("report", saved)) == ["a", "b", "c"]
    assert len(shell.segments) == 1


def doctor(tmp_path, variables):
    collector = Collector(variables.get("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"))
    (tmp_path / "triton").mkdir()  # an engine, since to have none is a problem
    (tmp_path / "triton/__init__.py").touch()
    path = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(tmp_path)]))
    ours = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint, "OTEL_LLM_INFERENCE_JOURNAL_DIR": str(tmp_path)}
    ours["OTEL_LLM_INFERENCE_BLACKBOX_DIR"] = str(tmp_path)
    variables = variables | ours | {"PATH": str(programs_of(None)), "PYTHONPATH": path, "COLUMNS": "500"}
    try:
        done = subprocess.run(["otel-llm-inference", "doctor"], env=variables, capture_output=True, text=True)
    finally:
        collector.stop()
    assert done.returncode == 0, done.stdout + done.stderr
    return " ".join(done.stdout.split())


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_doctor_names_their_sdk_and_sends_with_ours(tmp_path, injected, protocol):
    said = doctor(tmp_path, injected | {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol})
    assert f"SDK 1.44.0, in {injected['PYTHONPATH'].split(':')[1]}, ahead of ours" in said
    assert "accepted a test span" in said


def test_the_path_that_doctor_gives_does_the_launchers_job_where_the_command_is_fixed(tmp_path):
    said = doctor(tmp_path, {})
    assert "ahead of ours" not in said
    [folder] = re.findall(r"PYTHONPATH=(\S+)", said)
    run = Toy(tmp_path, "serve()", {"PYTHONPATH": folder}, launcher=False).finish()
    assert len(run.telemetry.spans("request")) == 3
