"""What the history costs the reporter and the disk, and how long `explain` takes to find a request in it.

A host's pace drifts by more than the history costs. So several reporters follow one launch at the same time.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from msgspec.structs import replace
from running import PROGRAMS, launched

from otel_llm_inference.schema import attr
from otel_llm_inference.settings import Settings
from otel_llm_inference.store import contents, folder, segment
from support.on_the_host import Shell
from support.vllm_server import Server

SECONDS = 40
CLIENTS = 48
SEARCHED = 100_000
# Each reporter's sampler, and the size of its history.
TWINS = {
    "on": ("always_on", 256),
    "on, plain": ("always_on", 0),
    "on, plain again": ("always_on", 0),
    "off": ("always_off", 256),
    "off, plain": ("always_off", 0),
}


@contextmanager
def _twins(run):
    run.reporter()
    [launch] = run.journals.iterdir()
    run.telemetry.add_spans = run.telemetry.add_metrics = lambda _: None
    with ExitStack() as stack:
        twins = {}
        for name, (sampler, megabytes) in TWINS.items():
            variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": run.collector.endpoint, "OTEL_TRACES_SAMPLER": sampler}
            variables["OTEL_BSP_MAX_QUEUE_SIZE"] = "1000000"  # one that shed spans would seem cheap
            variables["OTEL_LLM_INFERENCE_BLACKBOX_DIR"] = str(run.folder / name)
            variables["OTEL_LLM_INFERENCE_HISTORY_MEGABYTES"] = str(megabytes)
            command = [sys.executable, PROGRAMS / "twin_reporter.py", launch]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            twins[name] = stack.enter_context(subprocess.Popen(command, env=variables, **pipes))
            stack.callback(twins[name].kill)
        _progress(twins)  # they catch up
        yield twins


def _progress(twins):
    """Each one's CPU time, and its count of requests."""
    for each in twins.values():
        print(file=each.stdin, flush=True)
    return {name: [*map(float, each.stdout.readline().split())] for name, each in twins.items()}


def _cpu_costs(label, run, load):
    with _twins(run) as twins:
        before, began = _progress(twins), time.monotonic()
        load()
        after = _progress(twins)
    label += f" at {(after['on'][1] - before['on'][1]) / (time.monotonic() - began):.0f} requests a second"
    used = {name: (after[name][0] - before[name][0]) / (after[name][1] - before[name][1]) for name in TWINS}
    for sampler in "on", "off":
        plain, ours = used[f"{sampler}, plain"], used[sampler]
        each = f"{plain * 1e3:.2f} to {ours * 1e3:.2f} ms a request"
        yield f"The history in the reporter's CPU time: {label}, sampler {sampler}", f"{ours / plain - 1:+.1%}, {each}"
    yield "The same for a twin with no history", f"{used['on, plain again'] / used['on, plain'] - 1:+.1%}"


def history_on_stand_in():
    with launched("steady_traffic.py", 10 * SECONDS, 200) as run:
        yield from _cpu_costs("the stand-in", run, lambda: time.sleep(SECONDS))


def _chat(run, number):
    """Streams for eight tenants, each with a system prompt of its own."""
    chance, deadline, tenant = random.Random(number), time.monotonic() + SECONDS, number % 8
    while time.monotonic() < deadline:
        words = [tenant + 3] * 128 + chance.choices(range(3, 1000), k=min(3000, round(chance.lognormvariate(4.5, 1))))
        body = {"messages": [{"role": "user", "content": " ".join(f"w{each}" for each in words)}], "stream": True}
        body |= {"max_tokens": chance.randint(8, 120), "ignore_eos": True}
        with run.post(uuid.uuid4().hex, body, "chat/completions", **{"X-Tenant": f"tenant-{tenant}"}) as answer:
            answer.read()


def history():
    variables = {"OTEL_METRIC_EXPORT_INTERVAL": None, "OTEL_LLM_INFERENCE_TENANT": "header:X-Tenant"}
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(CLIENTS) as pool:
        options, flags = {"step_ms": 10, "token_us": 20}, ("--max-num-seqs", 40, "--block-size", 32)
        with Server(Path(temporary), options, *flags, variables=variables) as run:
            yield from _cpu_costs("`vllm serve`", run, lambda: [*pool.map(_chat, [run] * CLIENTS, range(CLIENTS))])
        [(path, *_)] = Shell(run.folder / "on").segments
        yield from _at_scale(path, Shell(run.folder / "large"))


def _at_scale(real, shell):
    """The real chunks are repeated with new ids, each with the 200 requests of two seconds."""
    [preamble] = segment.preambles(real).values()
    chunks = [each for each in segment.chunks(real, [it.row for it in segment.places(real)]) if each.request_count]
    requests = _requests(contents.unpack(each.requests, contents.Spans) for each in chunks)
    shell.history.mkdir(0o700, parents=True)
    count, now, last_ids = SEARCHED // 200, time.time_ns(), []
    with closing(folder.Folder(shell.history, "large", folder.Limits(1 << 28))) as where:
        for number in range(count):
            until = now - (count - number) * 2 * 10**9
            batch, names = _copies([requests[(200 * number + at) % len(requests)] for at in range(200)], until)
            times = {"number": number, "since": until - 2 * 10**9, "until": until, "is_last": number == count - 1}
            held = {"request_count": 200, "names": contents.index_of(names), "requests": contents.pack(batch)}
            where.add(replace(chunks[number % len(chunks)], **times, **held), preamble)
            last_ids.append(names[-1])
    each = sum(path.stat().st_size for path, *_ in shell.segments) / SEARCHED
    room = (Settings().history_megabytes << 20) * (1 - 1 / folder.SEGMENTS_IN_CAP)
    yield "The history's bytes for each request", f"{each:,.0f}: {room / each / 6000:.0f} minutes at 100 a second"
    wall, cpu, _ = zip(*(_timed(shell, "explain", id) for id in last_ids[:: count // 10]), strict=True)
    figure = f"{statistics.median(wall):.2f} s, of which {statistics.median(cpu):.2f} s on a CPU"
    yield f"`explain ID` among {SEARCHED:,} requests", figure
    _, cpu, megabytes = _timed(shell, "tune", "--last", "1h")
    yield "`tune` on all of them", f"{cpu:.0f} s on a CPU, {megabytes:,.0f} MB"


def _requests(batches):
    """Each one's spans with their attributes, the root first."""
    found = []
    for batch in batches:
        for each in batch.spans:
            found += [] if each.parent_id else [[]]
            found[-1].append((each, dict(batch.attributes(each))))
    return found


def _copies(requests, until):
    shapes, spans, names = {}, [], []
    shift, trace_ids = until - max(each[0][0].end for each in requests), {}
    for request in requests:
        root, known = request[0]
        trace_ids[root.trace_id], new = os.urandom(16).hex(), uuid.uuid4().hex
        old = known[attr.RESPONSE_ID].removeprefix("chatcmpl-")
        for span, attributes in request:
            values = json.loads(json.dumps([*attributes.values()]).replace(old, new))
            shape = shapes.setdefault(tuple(attributes), len(shapes))
            times = {"start": span.start + shift, "end": span.end + shift}
            spans.append(replace(span, trace_id=trace_ids[root.trace_id], shape=shape, values=values, **times))
        names += trace_ids[root.trace_id], known[attr.REQUEST_ID].replace(old, new), f"chatcmpl-{new}"
    return contents.Spans([*shapes], spans), names


def _timed(shell, *arguments):
    """A whole command's seconds, its CPU time, and its peak of memory in MB."""
    began = time.monotonic()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, status, usage = os.wait4(
        subprocess.Popen(["otel-llm-inference", *arguments], env=shell.variables, **quiet).pid, 0
    )
    if status:
        sys.exit(f"`{' '.join(arguments)}` failed.")
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3
