"""What we use outside the engine's steps: the reporter, importing, and growth over a million requests."""

import os
import resource
import statistics
import subprocess
import sys
import time
from contextlib import suppress

import environments
from running import cpu_seconds, launched, megabytes

from support.launching import PROGRAMS, programs_of

HEAP = "RssAnon", "VmSwap"  # pages of files come and go with the machine's other work


def _losses(run):
    lost = {point["dropped.reason"]: point.value for point in run.telemetry.points("dropped") if point.value}
    lost.pop("rate_cap", None)  # step spans left out by design
    return lost or "nothing"


def _under_load(rate, seconds, variables=None):
    """The reporter's cores and peak memory, once it has started, and the finished run."""
    with launched("steady_traffic.py", seconds + 8, rate, variables=variables) as run:
        pid = run.reporter()
        time.sleep(5)
        before = cpu_seconds(pid)
        time.sleep(seconds)
        cores, peak = (cpu_seconds(pid) - before) / seconds, megabytes(pid, "VmHWM")
        return cores, peak, run.finish(healthy=False), run.result


def reporter():
    turns = [_under_load(200, 20) for _ in range(2)]
    cores, (_, peak, run, _) = statistics.mean(turn[0] for turn in turns), turns[-1]
    label = "Reporter at 200 requests, 500 steps and 25,000 tokens a second"
    yield label, f"{cores:.3f} core, {peak:.0f} MB, dropped: {_losses(run)}"
    yield "Reporter's CPU time for each traced request", f"{cores / 200 * 1e3:.2f} ms"


def counted(run, requests):
    timed, traced = run.telemetry.samples("gen_ai.server.request.duration"), run.spans["llm_inference.request"]
    return f"{timed:,} of {requests:,} counted, {traced:,} traced, dropped: {_losses(run)}"


def overload():
    cores, peak, run, sent = _under_load(2000, 20)
    label = f"Reporter at {sent['requests'] / sent['seconds']:,.0f} requests a second"
    yield label, f"{cores:.2f} core, {peak:.0f} MB, {counted(run, sent['requests'])}"
    with launched(PROGRAMS / "burst.py") as run:
        pid, peak = run.reporter(), 0
        with suppress(OSError):
            while any(run.journals.glob("otel-llm-inference-*")):
                peak = max(peak, megabytes(pid, "VmHWM"))
                time.sleep(0.05)
        run.finish(healthy=False)
        tokens = {kind: run.telemetry.total("tokens", {"token.type": kind}) for kind in ("input", "output")}
        are_exact = (tokens | {"steps": run.telemetry.samples("step.duration")}).items() <= run.result.items()
        figure = f"{peak:.0f} MB, tokens and steps {'exact' if are_exact else 'WRONG'}"
        yield "A burst of 20,000 queued requests", f"{figure}, {counted(run, run.result['requests'])}"


def _launch_seconds(programs):
    variables = {"PATH": str(programs), "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(["opentelemetry-instrument", "python", "-c", "pass"], env=variables, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def import_cost():
    ours, stock = programs_of("benchmarks"), programs_of("stock")
    environments._uv("pip", "uninstall", "--python", stock / "python", "otel-llm-inference")
    pairs = [(_launch_seconds(ours), _launch_seconds(stock)) for _ in range(41)][1:]
    extras = [first / second - 1 for first, second in pairs]
    extra, margin = statistics.mean(extras), 2.02 * statistics.stdev(extras) / len(extras) ** 0.5
    stock_ms = statistics.median(second for _, second in pairs) * 1000
    yield "Import cost with no engine, over the stock distro", f"{extra:+.1%} ± {margin:.1%} of {stock_ms:.0f} ms"


def soak():
    total = int(os.environ.get("SOAK_REQUESTS", 1_000_000))
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": 0, "OTEL_TRACES_SAMPLER": "traceidratio"}
    variables |= {"OTEL_TRACES_SAMPLER_ARG": 0.02}
    with launched("vllm_soak.py", total, environment="vllm", variables=variables) as run:
        readings = []
        for tenth in range(1, 11):
            run.wait_for((run.folder / f"tenth-{tenth}").exists, "the next tenth")
            disk = sum(path.stat().st_size for path in run.journals.glob("*/*")) / 2**20
            series = len(run.wait_for(lambda: run.telemetry.exports, "an export")[-1])
            readings.append((megabytes(run.process.pid, *HEAP), megabytes(run.reporter(), *HEAP), disk, series))
            print(f"soak, tenth {tenth}:", *map(round, readings[-1]), file=sys.stderr)
        run.finish(healthy=False)
    names = "engine's memory, MB", "reporter's memory, MB", "journals, MB", "series"
    for name, first, last in zip(names, readings[0], readings[-1], strict=True):
        yield f"Soak, after a tenth and at the end: {name}", f"{first:.0f}, {last:.0f}"
    timed = run.telemetry.samples("gen_ai.server.request.duration")
    yield "Soak: requests counted", f"{timed:,} of {total:,}, dropped: {_losses(run)}"
