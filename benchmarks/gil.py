"""Telemetry's share of the time for which a process holds the GIL, from py-spy's samples.

The C extension has no frames, so its time shows on the engine's lines that call a hooked method. All that is spent on
those lines, but not in that method, is charged to us. Unwinding native stacks would slow the engine fifteenfold.
"""

import linecache
import math
import re
import subprocess
import sys
import time
from collections import Counter
from functools import cache
from pathlib import Path

TELEMETRY = re.compile(r"/otel_llm_inference/|/opentelemetry/|/vllm/tracing/|do_tracing")
ENGINE = re.compile(r"-packages/(vllm|sglang|transformers|torch)/|/(rig|programs)/")
# Frames below these are the engine's own work. Any other call that we make into the engine is our cost.
WRAPPER = re.compile(r"/vllm/tracing/|/opentelemetry/")
# These call only our own code and what they stand for, which may be a library's function, such as a pool's `submit`.
OUR_WRAPPER = re.compile(r"(\.(method|watch) \(.*/otel_llm_inference/patching/|Exchange\._complete \()")
WATCHDOG = "the watchdog, which samples stacks during a slowdown"
_SCHEDULERS = "schedule|update_from_output|add_request|_free_request|touch|append_n|prepend_n"
CALL_SITE = re.compile(
    rf"(scheduler|self|pool|queue)\.({_SCHEDULERS})\(|return func\(\*args|output_processor\.process_outputs\("
    r"|model_runner\.execute_model\(|dp_utils\.dispatch"
)
_CALLERS = "-packages/vllm/v1/(?:engine/(?:core|async_llm|llm_engine)|core/.*|serial_utils)|/vllm_features"
HOOKED = re.compile(rf"(\w+\.)?({_SCHEDULERS}|execute_model|sample_tokens|process_outputs|dispatch_cg_and_sync_dp) \(")
NATIVE = "at the call in "


@cache
def is_call_site(frame):
    found = re.search(rf"\((.*(?:{_CALLERS})\.py):(\d+)\)$", frame)
    return bool(found and CALL_SITE.search(linecache.getline(found[1], int(found[2]))))


def owner(stack):
    """What a sample is charged to. A library's time goes to whoever called it."""
    if "/otel_llm_inference/launch/watchdog.py" in stack:
        return WATCHDOG
    is_in_engine, inner = False, ""
    for frame in reversed(stack.split(";")):
        if TELEMETRY.search(frame):
            if (is_in_engine and WRAPPER.search(frame)) or (inner and OUR_WRAPPER.search(frame)):
                return None
            return re.sub(r"\(.*?(otel_llm_inference|-packages)/(?!.*otel_llm_inference/)|:\d+", "", frame).rstrip(")")
        if is_call_site(frame):
            return None if HOOKED.match(inner) else NATIVE + frame.partition(" (")[0]
        is_in_engine, inner = is_in_engine or bool(ENGINE.search(frame)), frame
    return None


def margin(part, samples):
    """Half of its 95% interval."""
    return 1.96 * math.sqrt(part * (1 - part) / samples)


def profile(engine, batch, seconds, pid=None):
    """Returns the share of each thing that is charged, and the number of samples."""
    engine.order(batch, seconds + 1)
    time.sleep(1)
    found = sample(engine.run.folder, pid or engine.pid, seconds)
    engine.answer()
    return found


def in_words(label, frames, samples, plain=None):
    """`plain`: the profile of the same load without us, whose calling lines are taken off. Ours goes to stderr."""
    print(label, *[f"  {part:.2%} {frame}" for frame, part in frames.items()][:25], sep="\n", file=sys.stderr)
    charged = sum(frames.values())
    note = f"; {part:.1%} is {WATCHDOG}" if (part := frames.get(WATCHDOG, 0)) >= 0.001 else ""
    if plain is None:
        return f"GIL share: {label}", f"{charged:.1%} ± {margin(charged, samples):.1%}{note}"
    own = sum(plain[0].values())
    both = math.hypot(margin(charged, samples), margin(own, plain[1]))
    return f"GIL share: {label}", f"{charged - own:.1%} ± {both:.1%}: {charged:.1%} less {own:.1%} without us{note}"


def sample(folder, pid, seconds):
    samples = folder / "samples.txt"
    # It pauses the process for each sample. Read from a running one, a sixth of the stacks fail and others are torn.
    options = ["--gil", "--full-filenames", "--format", "raw", "--rate", "300"]
    command = [Path(sys.executable).with_name("py-spy"), "record", *options, "-d", seconds, "-o", samples]
    subprocess.run([*map(str, command), "--pid", str(pid)], check=True, capture_output=True)
    frames = Counter()
    for line in samples.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        frames[owner(stack)] += int(count)
    total = frames.total()
    return {frame: count / total for frame, count in frames.most_common() if frame}, total
