"""Faults are injected into a load one at a time. How many are found, with what cause, and what else is flagged?"""

import os
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from running import loaded

from support import slowing
from support.vllm_server import Server

ROUNDS = int(os.environ.get("ROUNDS", 5))
REST_SECONDS = 1.5
AFTERMATH_NS = 300_000_000  # the steps in flight when a fault ends still suffer it
PACE = {"step_ms": 20, "token_us": 50}


def _from_outside(pid, share):
    faults = {
        "stopped for 300 ms": ("cpu_contention", partial(slowing.stop, pid, 0.3)),
        "a crowded core": ("cpu_contention", partial(slowing.crowd, pid, 2, 12 if share > 0.1 else 48)),
    }
    if slowing.can_throttle():
        faults["a CPU quota"] = "cpu_throttled", partial(slowing.throttle, pid, 2, share)
    return faults


def _on_rig(server):
    order = partial(partial, slowing.in_worker, server)
    return {
        "10 steps doubled on the device": ("device", order("double on device", 10)),
        "10 steps doubled on the host": ("host", order("double on host", 10)),
        "300 ms on the device": ("device", order("device", 1, 300)),
        "300 ms on the host": ("host", order("host", 1, 300)),
        "a full collection": ("gc", order("gc", 1, 300)),
        "a compile": ("compile", order("compile", 1, 300)),
        "a blocked server": ("server", partial(server.stream, "blocker", tokens=1, **{"X-Block": "0.3"})),
        **_from_outside(server.core, 0.01),
    }


def _inject(faults, rest):
    injected = []
    for _ in range(ROUNDS):
        for name, (cause, inject) in faults.items():
            time.sleep(rest)
            began = time.time_ns()
            inject()
            injected.append((name, cause, began, time.time_ns() + AFTERMATH_NS))
    time.sleep(rest + 3)
    return injected


def _score(label, injected, telemetry, steps):
    spans, found, right = telemetry.spans("slowdown"), Counter(), Counter()
    false = {span.id: span for span in spans}
    for name, cause, began, ended in injected:
        during = [span for span in spans if span.start < ended and began < span.end]
        for span in during:
            false.pop(span.id, None)
        named = max(during, key=lambda span: span["slowdown.lost_seconds"])["slowdown.cause"] if during else None
        found[name], right[name] = found[name] + bool(during), right[name] + (named == cause)
        if named != cause:
            print(f"{name}: {named}", [span.attributes for span in during][:1], file=sys.stderr)
    for span in false.values():
        print("no fault:", span.attributes, file=sys.stderr)
    clean = steps - sum(span["slowdown.steps"] for span in spans if span.id not in false)
    flagged = sum(span["slowdown.steps"] for span in false.values())
    figures = f"{found.total()} of {len(injected)} found, {right.total()} with the right cause"
    yield f"Slowdowns, {label}", f"{figures}; {flagged} of {clean:,} clean steps flagged"


def slowdowns():
    for label, is_async in ("asynchronous device", True), ("blocking worker", False):
        with tempfile.TemporaryDirectory() as folder:
            options = PACE | {"is_async": is_async, "orders": folder}
            with Server(Path(folder), options, "--middleware", "rig_middleware.Blocking") as server:
                with slowing.mixed_load(server):
                    time.sleep(15)
                    injected = _inject(_on_rig(server), REST_SECONDS)
                yield from _score(label, injected, server.telemetry, server.telemetry.samples("step.duration"))


def slowdowns_on_cpu_model():
    variables = {"OTEL_METRIC_EXPORT_INTERVAL": 1000, "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": 1}
    with loaded("vllm_load.py", "model", environment="vllm-cpu", variables=variables) as engine:
        del engine.run.telemetry.add_spans  # they are kept
        faults = _from_outside(engine.pid, 0.25)
        engine.order(4, 45 + ROUNDS * len(faults) * 6.5)
        time.sleep(40)
        injected = _inject(faults, 4)
        engine.answer()
    telemetry = engine.run.telemetry
    yield from _score("SmolLM2-135M on the CPU", injected, telemetry, telemetry.samples("step.duration"))
