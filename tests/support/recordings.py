"""Recordings as OTLP/JSON, and what a launch sent to its collector, read as the report reads a recording."""

import json
import socket
from pathlib import Path

from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.recording import otlp_json
from otel_llm_inference.report.load.reading import read
from support.launching import CHECKOUT, programs_of

_FIELDS = {"traces": "resourceSpans", "metrics": "resourceMetrics", "logs": "resourceLogs"}


def recorded_by(launch):
    path, received = launch.folder / "collected.jsonl", launch.collector.received
    path.write_text("".join(f"{json.dumps(otlp_json.from_protobuf(each.signal, each.body))}\n" for each in received))
    return read([path])


def lines(recording, signal=None):
    """What `save --otlp` gives: all of it, or one signal's."""
    result = CliRunner().invoke(main, ["save", "--otlp", "--out", "-", str(recording)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    start = f'{{"{_FIELDS[signal]}"' if signal else ""
    return [line for line in result.stdout.splitlines(keepends=True) if line.startswith(start)]


def metrics_alone(recording):
    """A file beside the recording that has none of its spans."""
    (path := recording.with_name("metrics.jsonl")).write_text("".join(lines(recording, "metrics")))
    return path


def exports(recording, signal):
    return [*map(json.loads, lines(recording, signal))]


def spans(recording):
    return [
        span
        for export in exports(recording, "traces")
        for resource in export["resourceSpans"]
        for scope in resource["scopeSpans"]
        for span in scope["spans"]
    ]


def without_this_machine(text, folder):
    """For a sample that real vLLM made in `folder`. The text is JSON."""
    private = {folder: "/tmp", programs_of("vllm").parent: "/venv", CHECKOUT: "/checkout"}
    private |= {Path.home(): "/home", f'"{socket.gethostname()}"': '"host"'}
    for ours, plain in private.items():
        text = text.replace(str(ours), plain)
    return text
