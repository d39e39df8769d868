"""What `run` costs for each request, and what the commands that read take on large inputs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from large_recordings import CHATS, REQUESTS, write_json, write_stored
from running import PROGRAMS, cpu_seconds

from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.store import recording_cap
from support.launching import wait_until

COMMAND = Path(sys.executable).with_name("otel-llm-inference")
CHATS_SECONDS = 40
ENGINES, STEPS_TO_FILL = 8, 12_000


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


def _cost(expected: str, *arguments) -> str:
    """The CPU time and peak memory of a whole command, which must print the expected words."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([COMMAND, *arguments], **pipes) as process:
        printed, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    if expected not in " ".join(printed.split()):
        sys.exit(f"`{arguments[0]}` does not say {expected!r}:\n{printed}")
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1e3:,.0f} MB"


def _large_recordings(folder: Path):
    """Each with its number of requests and its description."""
    with _running(folder, 2083, REQUESTS // 2083) as process:
        pass
    yield folder / "out", process.result["requests"], "that `run` recorded of the stand-in"
    count = write_json(traces := folder / "traces.jsonl", REQUESTS, CHATS, CHATS_SECONDS)
    (stored := folder / "stored").mkdir()
    write_stored(stored, traces)
    yield stored, count, "of chats, in .sqlite files"
    yield traces, count, f"of chats, in {traces.stat().st_size / 1e6:,.0f} MB of JSON"
    count = write_json(traces, REQUESTS)
    yield traces, count, f"with steps and preemptions, in {traces.stat().st_size / 1e6:,.0f} MB of JSON"


def report():
    with tempfile.TemporaryDirectory() as temporary:
        for path, count, words in _large_recordings(Path(temporary)):
            yield f"`report` on {count:,} requests {words}", _cost(f"{count:,} requests", "report", path)
            yield "`compare` on two such recordings", _cost("TTFT p95", "compare", path, path)


def empty_objects():
    with tempfile.TemporaryDirectory() as temporary:
        for each, refusal in ("{}", "not telemetry"), ('{"a":[]}', "not telemetry"), ('{"name":"abcdef"}', "no spans"):
            with open(path := Path(temporary, "other.json"), "w") as file:
                file.writelines(["[", *[f"{each}," * (300_000 // (len(each) + 1))] * 200, "{}]"])
            yield f"`report` on a document of 60 MB of `{each}`", _cost(refusal, "report", path)


def eight_engines():
    with tempfile.TemporaryDirectory() as temporary:
        program = [sys.executable, PROGRAMS / "full_journals.py", str(ENGINES), str(STEPS_TO_FILL)]
        command, variables = [COMMAND, "run", "--out", f"{temporary}/out", "--", *program], {"TMPDIR": temporary}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
            process.stdout.readline()
            # Each engine is a launch. Together they stand for the ranks of one, whose folder has all their journals.
            (launch := Path(temporary, "launch")).mkdir()
            for each in {path.resolve() for path in Path(temporary).rglob("*.journal")}:
                os.link(each, launch / each.name)
            time.sleep(6)  # they ran far faster than an engine, so the last 5 s would be most of their journals
            yield f"`top --once` on {ENGINES} full journals", _cost("64 running", "top", "--once", launch)
            yield "`blackbox` on them", _cost("batch of 64", "blackbox", launch)
            process.communicate()
