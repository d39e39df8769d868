"""How long `report` takes on a large recording, and how much memory.

python benchmarks/report_scale.py [REQUESTS [FOLDER]]

The recording is the sample's real requests, steps and preemptions, repeated with new ids and later times.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAMPLE = Path(__file__).resolve().parents[1] / "tests/samples/recording-v1/traces-000001.jsonl"
REPEATED = ("llm_inference.request", "llm_inference.step", "llm_inference.preemption")
SECONDS_APART = 0.3
MOST_SECONDS, MOST_MEGABYTES = 30, 1000


def copy_of(span: dict, number: int) -> dict:
    ids = {key: f"{number:06x}{span[key][6:]}" for key in ("traceId", "spanId", "parentSpanId") if key in span}
    shift = round(number * SECONDS_APART * 1e9)
    times = {key: str(int(span[key]) + shift) for key in ("startTimeUnixNano", "endTimeUnixNano")}
    attributes = [
        {"key": each["key"], "value": {"stringValue": f"{number}-{each['value']['stringValue']}"}}
        if each["key"] == "llm_inference.request.id"
        else each
        for each in span.get("attributes", ())
    ]
    return span | ids | times | {"attributes": attributes}


def write_recording(path: Path, requests: int) -> int:
    text = SAMPLE.read_text()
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
        for first in range(1, copies, 8):  # about 500 spans an export, as the SDK sends
            batch = [copy_of(span, number) for number in range(first, min(first + 8, copies)) for span in spans]
            export = {"resource": ours[0][0], "scopeSpans": [{"scope": ours[0][1]["scope"], "spans": batch}]}
            print(json.dumps({"resourceSpans": [export]}, separators=(",", ":")), file=file)
    return copies * in_each


def measure(folder: Path, requests: int) -> bool:
    recording = folder / "traces.jsonl"
    count = write_recording(recording, requests)
    began = time.monotonic()
    command = [Path(sys.executable).with_name("otel-llm-inference"), "report", folder]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    seconds, usage = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    if f"{count:,} requests" not in printed:
        sys.exit(f"The report does not count {count:,} requests:\n{printed}")
    print(f"{count:,} requests in {recording.stat().st_size / 1e6:,.0f} MB")
    print(f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {megabytes:,.0f} MB at the peak")
    print(f"a page of {(folder / 'report.html').stat().st_size / 1e3:,.0f} KB")
    return seconds < MOST_SECONDS and megabytes < MOST_MEGABYTES


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        where = Path(sys.argv[2] if len(sys.argv) > 2 else temporary)
        where.mkdir(exist_ok=True)
        if not measure(where, int(sys.argv[1]) if len(sys.argv) > 1 else 100_000):
            sys.exit(f"Over {MOST_SECONDS} s or {MOST_MEGABYTES} MB.")
