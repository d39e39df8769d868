"""How long `report` takes on a large recording, and how much memory.

The recording is the sample's real requests, steps and preemptions, repeated with new ids and later times.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

SAMPLE = Path(__file__).resolve().parents[1] / "tests/samples/recording-v1/traces-000001.jsonl"
REPEATED = ("llm_inference.request", "llm_inference.step", "llm_inference.preemption")
SECONDS_APART = 0.3
REQUESTS = 100_000
SPANS_IN_EXPORT = 512  # as the SDK sends


def copy_of(span: dict, number: int, seconds_apart: float) -> dict:
    ids = {key: f"{number:06x}{span[key][6:]}" for key in ("traceId", "spanId", "parentSpanId") if key in span}
    shift = round(number * seconds_apart * 1e9)
    times = {key: str(int(span[key]) + shift) for key in ("startTimeUnixNano", "endTimeUnixNano")}
    attributes = [
        {"key": each["key"], "value": {"stringValue": f"{number}-{each['value']['stringValue']}"}}
        if each["key"] == "llm_inference.request.id"
        else each
        for each in span.get("attributes", ())
    ]
    return span | ids | times | {"attributes": attributes}


def write_recording(path: Path, requests: int, sample: Path = SAMPLE, seconds_apart: float = SECONDS_APART) -> int:
    text = sample.read_text()
    ours = [
        (of_resource["resource"], scoped)
        for line in text.splitlines()
        for of_resource in json.loads(line)["resourceSpans"]
        for scoped in of_resource["scopeSpans"]
        if scoped["scope"]["name"] == "otel_llm_inference"
    ]
    spans = [span for _, scoped in ours for span in scoped["spans"] if span["name"].startswith(REPEATED)]
    in_each = sum(span["name"] == REPEATED[0] for span in spans)
    copies = -(-requests // in_each)
    with open(path, "w") as file:
        file.write(text)
        copied = (copy_of(span, number, seconds_apart) for number in range(1, copies) for span in spans)
        while batch := [*islice(copied, SPANS_IN_EXPORT)]:
            export = {"resource": ours[0][0], "scopeSpans": [{"scope": ours[0][1]["scope"], "spans": batch}]}
            print(json.dumps({"resourceSpans": [export]}, separators=(",", ":")), file=file)
    return copies * in_each


def report():
    with tempfile.TemporaryDirectory() as temporary:
        recording, page, printed = (Path(temporary, name) for name in ("traces.jsonl", "report.html", "printed.txt"))
        count = write_recording(recording, REQUESTS)
        began = time.monotonic()
        with printed.open("w") as output:
            command = [Path(sys.executable).with_name("otel-llm-inference"), "report", recording.parent]
            usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)[2]
        seconds = time.monotonic() - began
        if f"{count:,} requests" not in printed.read_text():
            sys.exit(f"The report does not count {count:,} requests:\n{printed.read_text()}")
        label = f"`report` on {count:,} requests in {recording.stat().st_size / 1e6:,.0f} MB"
        yield label, f"{seconds:.0f} s, {usage.ru_maxrss / 1e3:,.0f} MB, a page of {page.stat().st_size / 1e3:,.0f} KB"
