"""What `opentelemetry-instrument` does to a program that uses no engine."""

import subprocess

import pytest

from otel_llm_inference import settings
from support.launching import Launch, programs_of, run_script

IDLE = """
import os, sys
from pathlib import Path
assert not {"torch", "vllm", "click", "msgspec", "otel_llm_inference.reporter"} & sys.modules.keys()
assert not Path(os.environ["OTEL_LLM_INFERENCE_JOURNAL_DIR"]).exists()
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    pass
else:
    sys.exit("there is a child process")
"""
SHOW_SETTINGS = """
import json, subprocess, sys
from otel_llm_inference import launch
subprocess.run([sys.executable, "-c", "pass"])
print("RESULT", json.dumps(vars(launch.settings)))
"""


def test_it_imports_no_engine_starts_nothing_and_prints_nothing(tmp_path):
    run = run_script(tmp_path, IDLE)
    assert run.output == ""
    assert not run.telemetry.all_spans + run.telemetry.exports


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [("step_spans", "some", "sampled, all, none"), ("top_requests", "-1", "a whole number from 0 to 500")],
)
def test_a_bad_setting_gets_one_message_and_the_default(tmp_path, name, value, allowed):
    variable = settings.PREFIX + name.upper()
    run = run_script(tmp_path, SHOW_SETTINGS, variables={variable: value})
    [message] = run.log
    assert variable in message
    assert allowed in message
    assert run.result[name] == getattr(settings.Settings(), name)


def test_a_misspelt_setting_is_named(tmp_path):
    [message] = run_script(tmp_path, "", variables={"OTEL_LLM_INFERENCE_STEP_SPAN": "all"}).log
    assert "'OTEL_LLM_INFERENCE_STEP_SPAN' is not a setting" in message


def test_every_setting_is_a_flag(tmp_path):
    usage = subprocess.check_output([programs_of(None) / "opentelemetry-instrument", "--help"], text=True)
    assert all(f"--{variable.removeprefix('OTEL_').lower()}" in usage for variable in settings.VARIABLES)
    run = Launch(tmp_path, ["--llm_inference_top_requests", 7, "python", "-c", SHOW_SETTINGS]).finish()
    assert run.result["top_requests"] == 7


def test_the_defaults_are_otlp_over_http_every_five_seconds(tmp_path):
    script = "import json, os; print('RESULT', json.dumps(dict(os.environ)))"
    variables = run_script(tmp_path, script, variables={"OTEL_METRIC_EXPORT_INTERVAL": None}).result
    assert variables["OTEL_METRIC_EXPORT_INTERVAL"] == "5000"
    assert variables["OTEL_EXPORTER_OTLP_PROTOCOL"] == "http/protobuf"


def test_a_programs_own_spans_are_exported(tmp_path):
    run = run_script(tmp_path, "from opentelemetry import trace; trace.get_tracer('app').start_span('mine').end()")
    assert run.telemetry.span("mine").resource["service.name"] == "llm-inference"
