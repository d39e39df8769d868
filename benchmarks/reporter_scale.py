"""The reporter under large batches, a very long queue and very long prompts."""

import json
import time
from contextlib import suppress
from typing import NamedTuple

from own_costs import counted
from running import cpu_seconds, launched, megabytes

CHAT = {"prompt_tokens": (20, 140), "output_tokens": (16, 240), "tenants": 8}


class Followed(NamedTuple):
    """What the reporter took for one launch, from its start to its end."""

    cpu_ms: float  # for each request
    megabytes: float
    seconds_after_engine: float
    totals: str


def _follow(**load):
    with launched("large_load.py", json.dumps(load)) as run:
        pid, cpu, peak = run.reporter(), 0, 0
        with suppress(OSError):
            while any(run.journals.glob("otel-llm-inference-*")):
                cpu, peak = cpu_seconds(pid), max(peak, megabytes(pid, "VmHWM"))
                time.sleep(0.05)
        ended, sent = time.monotonic(), run.finish(healthy=False).result
        found = {kind: run.telemetry.total("tokens", {"token.type": kind}) for kind in ("input", "output")}
        found["steps"] = run.telemetry.samples("step.duration")
        totals = f"{found['steps']:,} of {sent['steps']:,} steps, tokens and steps "
        totals += f"{'exact' if found.items() <= sent.items() else 'WRONG'}, {counted(run, sent['requests'])}"
        return Followed(cpu / sent["requests"] * 1e3, peak, ended - sent["ended"], totals)


def large_batches():
    for batch, step_seconds, token_seconds in (256, 0.001, 5e-6), (4096, 0.015, 3e-6):
        found = _follow(
            requests=20_000, batch=batch, step_seconds=step_seconds, prefill_token_seconds=token_seconds, **CHAT
        )
        label = f"Reporter's CPU time for each traced request, batch {batch:,}"
        yield label, f"{found.cpu_ms:.2f} ms, {found.megabytes:.0f} MB, {found.totals}"


def long_queue():
    many, lengths = 100_000, {"prompt_tokens": (20, 20), "output_tokens": (8, 8)}
    found = _follow(requests=many, waiting=many, tenants=many, batch=1024, step_seconds=0.02, **lengths)
    cost = f"{found.cpu_ms:.2f} ms a request, {found.megabytes:.0f} MB"
    figure = f"done {found.seconds_after_engine:.1f} s after the engine, {cost}, {found.totals}"
    yield "100,000 queued, batch 1,024, 100,000 tenants", figure


def long_prompts():
    found = _follow(requests=80, batch=16, prompt_tokens=(10**6, 10**6), output_tokens=(128, 128), step_seconds=0.001)
    yield "16 prompts of a million tokens at a time", f"{found.megabytes:.0f} MB, {found.totals}"
