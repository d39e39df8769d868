"""What `run` costs for each request, and how long `report` takes on a large recording, with how much memory.

That recording is the sample's real requests, steps and preemptions, repeated with new ids and later times.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

from running import PROGRAMS, cpu_seconds

from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.store import recording_cap
from support.launching import wait_until

SAMPLE = Path(__file__).resolve().parents[1] / "tests/samples/recording-v1/traces-000001.jsonl"
REPEATED = ("llm_inference.request", "llm_inference.step", "llm_inference.preemption")
SECONDS_APART = 0.3
REQUESTS = 100_000
COMMAND = Path(sys.executable).with_name("otel-llm-inference")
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


@contextmanager
def _running(folder: Path, rate: int, seconds: int):
    """`run` on steady traffic, recording in `folder/out`."""
    program = [sys.executable, PROGRAMS / "steady_traffic.py", str(seconds), str(rate)]
    variables = os.environ | {"TMPDIR": str(folder)}
    command = [COMMAND, "run", "--out", folder / "out", "--", *program]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        yield process
        process.result = json.loads(process.stdout.read().removeprefix(b"RESULT "))


def run_cost():
    rate, seconds = 200, 20
    with tempfile.TemporaryDirectory() as temporary:
        with _running(folder := Path(temporary), rate, seconds + 10) as process:
            launch = wait_until(lambda: next(folder.rglob("reporter"), None), "the reporter").parent
            time.sleep(6)
            with closing(Heartbeat.of(launch)) as heartbeat:
                pids = heartbeat.read().pid, process.pid
            before = [*map(cpu_seconds, pids)]
            time.sleep(seconds)
            used = [(cpu_seconds(pid) - at) / seconds / rate * 1e3 for pid, at in zip(pids, before, strict=True)]
        size = recording_cap.size_of(folder / "out") / process.result["requests"]
    yield "CPU time for each request under `run`: the reporter's / `run`'s", f"{used[0]:.2f} / {used[1]:.2f} ms"
    yield "A recording's size for each request", f"{size:,.0f} bytes"


def report():
    with tempfile.TemporaryDirectory() as temporary:
        recording, page, printed = (Path(temporary, name) for name in ("traces.jsonl", "report.html", "printed.txt"))
        count = write_recording(recording, REQUESTS)
        began = time.monotonic()
        with printed.open("w") as output:
            command = [COMMAND, "report", recording.parent]
            usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)[2]
        seconds = time.monotonic() - began
        if f"{count:,} requests" not in printed.read_text():
            sys.exit(f"The report does not count {count:,} requests:\n{printed.read_text()}")
        label = f"`report` on {count:,} requests in {recording.stat().st_size / 1e6:,.0f} MB of JSON"
        yield label, f"{seconds:.0f} s, {usage.ru_maxrss / 1e3:,.0f} MB, a page of {page.stat().st_size / 1e3:,.0f} KB"
