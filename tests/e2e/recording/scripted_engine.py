"""A program that journals a small engine's life. With the argument `kill`, it dies by SIGKILL in a request."""

import os
import signal
import sys
import time

from otel_llm_inference import ids, launch
from otel_llm_inference.journal import events
from otel_llm_inference.launch import record
from otel_llm_inference.schema import attr, span

ENGINE = "engine"
SECOND = 10**9
LARGE_REQUEST = "large\x1b[2J\nforged"


def start_up():
    root, began = ids.new_trace(), time.monotonic_ns() - 10 * SECOND

    def task(name, first, last, rank=0, attributes=None):
        task_ids = ids.child_of(root)
        record(events.TaskBegan(*task_ids, root.span_id, name, began + first * SECOND, ENGINE, rank))
        record(events.TaskEnded(task_ids.span_id, began + last * SECOND, attributes or {}, None))

    launch.describe(events.EngineSeen(ENGINE, "instance", "scripted", "1.2", "tiny\x1b[31m"))
    record(events.HookChanged("scripted.schedule", "active"))
    record(events.HookChanged("scripted.capture", "missing"))
    record(events.StartupBegan(*root, began))
    layout = {attr.KV_BLOCKS: 64, attr.KV_BLOCK_SIZE: 16, attr.KV_BYTES: 2 << 20, attr.KV_LAYOUT: ["2 x (64, 16) int8"]}
    for rank in 0, 1:
        task(span.MODEL_LOAD, 0, 4, rank)
        task(span.KV_CACHE_INIT, 4, 5, rank, layout)
    task(span.WARMUP, 5, 8)
    task(span.WARMUP_PHASE, 5, 7, attributes={attr.PHASE: "decode"})
    compile_graph(root, began + 9 * SECOND, "warmup", None, "(1, 16) int64")
    record(events.StartupEnded(root.trace_id, ENGINE, None))


def compile_graph(parent, start, stage, step, shape):
    compile_ids, inputs = ids.child_of(parent), {attr.COMPILE_INPUTS: [shape]}
    record(events.CompileBegan(*compile_ids, parent.span_id, start, "dynamo", stage, ENGINE, 0, step, inputs))
    record(events.CompileEnded(compile_ids.span_id, True, {attr.COMPILE_OUTCOME: "compiled"}, None))


def serve():
    peaks = {f"small-{blocks}": blocks for blocks in range(1, 7)} | {LARGE_REQUEST: 19}
    requests = list(peaks)
    record(events.PoolChanged(ENGINE, "device", 40, 0, 24, 0))
    record(events.QueuesChanged(ENGINE, len(requests), 0))
    for request in requests:
        record(events.RequestQueued(ENGINE, request, "text_completion", 10, 2))
        record(events.RequestAdmitted(ENGINE, request, 1, 0))
    record(events.BlocksChanged(ENGINE, counts={request: (blocks, 0, 0) for request, blocks in peaks.items()}))
    for number, joined, prefill, decode in (1, requests, 70, 0), (2, [], 0, 7):
        start = time.monotonic_ns()
        record(events.StepScheduled(ENGINE, number, len(requests), joined, [], prefill, decode))
        if number == 2:
            compile_graph(ids.of_step(ENGINE, number), start, "serving", number, "(7, 1) int64")
        record(events.StepExecuted(ENGINE, number, 0, start, time.monotonic_ns(), None))
        record(events.StepCompleted(ENGINE, number, len(requests)))
        time.sleep(1.5)  # several chunks, whose metrics must not be added together
    record(events.RequestPreempted(ENGINE, LARGE_REQUEST, 3, "recompute", 11, 19, None, None))
    for request in requests:
        if request == LARGE_REQUEST and "kill" in sys.argv:
            os.kill(os.getpid(), signal.SIGKILL)
        record(events.RequestFinished(ENGINE, request, "length", 2, 11))


if __name__ == "__main__":
    start_up()
    serve()
    print("the program's own output")
