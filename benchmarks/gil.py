"""Telemetry's share of the time for which a process holds the GIL, from py-spy's samples."""

import math
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

TELEMETRY = re.compile(r"/otel_llm_inference/|/opentelemetry/|/vllm/tracing/|do_tracing")
ENGINE = re.compile(r"-packages/(vllm|transformers|torch)/|/(rig|programs)/")
# Frames below these are the engine's own work. Any other call that we make into the engine is our cost.
WRAPPER = re.compile(r"\.(method|watch) \(.*/otel_llm_inference/patching/|/vllm/tracing/|/opentelemetry/")


def owner(stack):
    """The telemetry frame that a sample is charged to. A library's time goes to whoever called it."""
    is_in_engine = False
    for frame in reversed(stack.split(";")):
        if TELEMETRY.search(frame):
            if is_in_engine and WRAPPER.search(frame):
                return None
            return re.sub(r"\(.*?(otel_llm_inference|-packages)/(?!.*otel_llm_inference/)", "(", frame)
        is_in_engine |= bool(ENGINE.search(frame))
    return None


def as_text(part, samples):
    """With its 95% interval."""
    return f"{part:.1%} ± {1.96 * math.sqrt(part * (1 - part) / samples):.1%}"


def profile(engine, batch, seconds, pid=None, **order):
    """Returns each telemetry frame's share, and the number of samples."""
    samples = engine.run.folder / "samples.txt"
    engine.order(batch, seconds + 1, **order)
    time.sleep(1)
    # It pauses the process for each sample. Read from a running one, a sixth of the stacks fail and others are torn.
    options = ["--gil", "--full-filenames", "--function", "--format", "raw", "--rate", "300"]
    command = [Path(sys.executable).with_name("py-spy"), "record", *options, "-d", seconds, "-o", samples]
    subprocess.run([*map(str, command), "--pid", str(pid or engine.pid)], check=True, capture_output=True)
    engine.answer()
    frames = Counter()
    for line in samples.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        frames[owner(stack)] += int(count)
    total = frames.total()
    return {frame: count / total for frame, count in frames.most_common() if frame}, total
