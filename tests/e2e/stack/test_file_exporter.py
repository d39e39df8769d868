"""`report` on the file that the real Collector's file exporter writes."""

import subprocess

import pytest
import yaml

from e2e.faults.toy import Toy
from e2e.stack.servers import program
from support.launching import free_port, is_listening, wait_until
from unit.report.reporting import data

pytestmark = pytest.mark.engine


def test_it_is_whole_and_healthy(tmp_path):
    port, written, pipeline = free_port(), tmp_path / "telemetry.json", {"receivers": ["otlp"], "exporters": ["file"]}
    configuration = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": f"127.0.0.1:{port}"}}}},
        "exporters": {"file": {"path": str(written)}},
        "service": {
            "pipelines": {"traces": pipeline, "metrics": {**pipeline}},
            "telemetry": {"metrics": {"level": "none"}},
        },
    }
    (tmp_path / "collector.yaml").write_text(yaml.safe_dump(configuration))
    with subprocess.Popen([program("collector"), "--config", tmp_path / "collector.yaml"]) as collector:
        try:
            wait_until(lambda: is_listening(port), "the Collector", 60)
            Toy(tmp_path, "serve()", {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}).finish()
        finally:
            collector.terminate()
    found = data(written)
    assert (found["healthy"], found["warnings"], found["totals"]) == (
        True,
        [],
        {"requests": 3, "steps": 20, "preemptions": 0},
    )
    assert [(each["input_tokens"], each["output_tokens"]) for each in found["requests"]] == [(5, 20)] * 3
