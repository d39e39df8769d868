"""A stand-in engine that stalls in one step, runs some quick ones, and is killed in the last."""

import os
import signal
import time
from pathlib import Path

from otel_llm_inference import launch
from otel_llm_inference.journal import events
from otel_llm_inference.launch import record

ENGINE, LAST = os.urandom(8).hex(), 20

launch.describe(events.EngineSeen(ENGINE, ENGINE, "scripted", "1", "doomed"))
record(events.QueuesChanged(ENGINE, 1, 0))
for number in range(1, LAST + 1):
    start = time.monotonic_ns()
    record(events.StepScheduled(ENGINE, number, 1, ["victim"] if number == 1 else [], [], 0, 1))
    while number == 1 and "stall: " not in Path("output.txt").read_text():
        time.sleep(0.05)
    if number == LAST:
        os.kill(os.getpid(), signal.SIGKILL)
    record(events.StepExecuted(ENGINE, number, 0, start, time.monotonic_ns(), None))
    record(events.StepCompleted(ENGINE, number, 1))
