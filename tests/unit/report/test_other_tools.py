"""Tempo's forms of a trace, made from a real recording, and the trace that we write for Perfetto."""

import base64
import json
from collections import defaultdict

import pytest

from unit.report.reporting import SAMPLES, data, report

RECORDING = SAMPLES / "recording-with-parts"


def batches():
    lines = (RECORDING / "traces-000001.jsonl").read_text().splitlines()
    return [each for line in lines for each in json.loads(line)["resourceSpans"]]


def as_the_api_gives():
    found = batches()
    for span in (span for batch in found for scope in batch["scopeSpans"] for span in scope["spans"]):
        span |= {
            key: base64.b64encode(bytes.fromhex(span[key])).decode()
            for key in ("traceId", "spanId", "parentSpanId")
            if key in span
        }
        span["kind"] = "SPAN_KIND_INTERNAL"
    return found


def as_grafana_downloads():
    return [
        {
            "resource": batch["resource"],
            "instrumentationLibrarySpans": [
                {"instrumentationLibrary": {"name": it["scope"]["name"]}, "spans": it["spans"]}
                for it in batch["scopeSpans"]
            ],
        }
        for batch in batches()
    ]


@pytest.mark.parametrize(
    "document",
    [
        lambda: {"batches": as_the_api_gives()},
        lambda: {"trace": {"resourceSpans": as_the_api_gives()}},
        lambda: {"batches": as_grafana_downloads()},
    ],
)
def test_tempos_export_gives_the_same_requests_and_is_never_called_healthy(tmp_path, document):
    (path := tmp_path / "trace.json").write_text(json.dumps(document(), indent=2))
    found = data(path)
    assert found["requests"] == data(RECORDING)["requests"]
    assert "downloaded" in next(each["summary"] for each in found["findings"] if each["name"] == "incomplete-data")


def test_a_damaged_download_is_named(tmp_path):
    (path := tmp_path / "trace.json").write_text(json.dumps({"data": [{"spans": [{"spanID": "1"}], "processes": {}}]}))
    result = report(path)
    assert (result.exit_code, "Jaeger's or Tempo's JSON" in result.stderr) == (2, True)


def test_a_perfetto_trace_has_every_request_and_step_in_slices_that_nest(tmp_path):
    path, source = tmp_path / "trace.json", SAMPLES / "recording-v1"
    rows = data("--perfetto", path, source)["requests"]
    events = json.loads(path.read_text())["traceEvents"]
    tracks, names = defaultdict(list), {it["tid"]: it["args"]["name"] for it in events if it["name"] == "thread_name"}
    for each in (each for each in events if each["ph"] == "X"):
        tracks[each["tid"]].append(each)
    for slices in tracks.values():
        open_until = []
        for each in slices:
            open_until = [end for end in open_until if end > each["ts"]]
            assert all(each["ts"] + each["dur"] <= end for end in open_until)
            open_until.append(each["ts"] + each["dur"])
    lengths = {each["name"]: each["dur"] / 1e6 for each in events if "trace_id" in each["args"]}
    assert lengths == {row["id"]: pytest.approx(row["seconds"], abs=2e-6) for row in rows}
    assert sum(each["name"] == "preempted" for each in events) == 4
    steps = sum(len(slices) for lane, slices in tracks.items() if names[lane] == "steps")
    assert steps == (source / "traces-000001.jsonl").read_text().count('"name":"llm_inference.step"') > 0
    path.write_text("my notes")
    assert (report("--json", "--perfetto", path, source).exit_code, path.read_text()) == (2, "my notes")
