"""A stand-in engine: scripted events through the real reporter, for what needs a GPU, V0 or a fault.

Arguments: its model's name, the id of the request that holds 7 blocks, and how many ordinary requests follow.
Any more are the ids of requests that never release their blocks.
"""

import os
import sys
import time

from otel_llm_inference import ids, launch
from otel_llm_inference.journal import events
from otel_llm_inference.launch import record
from otel_llm_inference.schema import attr, span

ENGINE = ids.new_trace().trace_id.to_bytes(16).hex()
MODEL, HOLDER, ORDINARY = sys.argv[1], sys.argv[2], int(sys.argv[3])
now = time.monotonic_ns


def compile_graph(parent, stage, step, outcome):
    own = ids.child_of(parent)
    record(events.CompileBegan(*own, parent.span_id, now(), "dynamo", stage, ENGINE, 0, step, {attr.FUNCTION: "f"}))
    record(events.CompileEnded(own.span_id, True, {attr.COMPILE_OUTCOME: outcome}, None))


def start_up():
    root = ids.new_trace()
    launch.describe(events.EngineSeen(ENGINE, ENGINE, "scripted", "1", MODEL))
    record(events.HookChanged("scripted.capture", "missing"))
    record(events.StartupBegan(*root, now()))
    phase = ids.child_of(root)
    record(events.TaskBegan(*phase, root.span_id, span.WARMUP_PHASE, now(), ENGINE, 0))
    compile_graph(phase, "warmup", None, "compiled")
    for shape in "batch=4", "batch=8":
        record(events.BucketWarmed(ENGINE, 0, "decode", shape, 10**9))
    record(events.TaskEnded(phase.span_id, now(), {attr.PHASE: "decode"}, None))
    record(events.StartupEnded(root.trace_id, ENGINE, None))


def step(number, joined, left, size, bucket, compiles=False, seconds=0):
    start = now()
    record(
        events.StepScheduled(
            ENGINE, number, size, joined, left, 10 * len(joined), size - len(joined), start, dict.fromkeys(joined, 10)
        )
    )
    if compiles:
        compile_graph(ids.of_step(ENGINE, number), "serving", number, "limit")
    time.sleep(seconds)
    record(events.StepExecuted(ENGINE, number, 0, start, now(), None, [("decode", bucket, 4, 1)]))
    record(events.StepCompleted(ENGINE, number, size))
    record(events.StepTimedOnDevice(ENGINE, number, 0, 10**6))
    record(events.ServerWorked(ENGINE, "tokenize", 10**6), events.LoopLagged(ENGINE, [10**6]))


def admit(requests, number):
    for request in requests:
        record(events.RequestReceived(ENGINE, request, None, now(), None, tenant=request.partition("-")[0]))
        record(events.RequestQueued(ENGINE, request, "text_completion", 10, 2))
        record(events.RequestAdmitted(ENGINE, request, number, 0))


def finish(request, reason="length"):
    record(events.BlocksChanged(ENGINE, counts={request: (0, 0, 0)}))
    record(events.RequestFinished(ENGINE, request, reason, 2, 11))


def lease(request, seconds):
    """End as a prefill half. The blocks go at once, so only a very short lease has run out by then."""
    record(events.RequestSplit(ENGINE, request, "prefill", ENGINE + request, seconds))  # it names the trace
    record(events.BlocksChanged(ENGINE, counts={request: (1, 0, 0)}))
    record(events.RequestFinished(ENGINE, request, "length", 1, 10))
    record(events.BlocksChanged(ENGINE, counts={request: (0, 0, 0)}))


def serve():
    record(events.QueuesChanged(ENGINE, 2, 0, 1))
    record(events.ClientsLeftWaiting(ENGINE, 2, 10**9, 10**12, "handler (app.py:1)"))
    admit(["delayed"], 1)
    record(events.TokensRepeated(ENGINE, "delayed", 10, False))
    step(1, ["delayed"], [], 1, "batch=1", compiles=True)
    finish("delayed")
    admit(["unread"], 2), lease("unread", 0.001)
    for request in sys.argv[4:]:
        admit([request], 2)
        record(events.BlocksChanged(ENGINE, counts={request: (1, 0, 0)}))
        record(events.RequestFinished(ENGINE, request, "length", 2, 11))
    batch = [HOLDER, "swapped", "failed"]
    admit(batch, 2)
    step(2, batch, ["delayed"], 3, "batch=4")
    record(events.RequestPreempted(ENGINE, "swapped", 3, "swap", 11, 2, HOLDER, 7))
    record(events.BlocksChanged(ENGINE, counts={HOLDER: (7, 0, 0), "failed": (3, 0, 0), "swapped": (0, 0, 2)}))
    record(events.PoolChanged(ENGINE, "device", 10, 0, 54, 0))
    record(events.PoolChanged(ENGINE, "host", 2, 0, 6, 0))
    time.sleep(0.3)  # a slowdown
    step(3, [], ["swapped"], 2, None)
    record(events.QueuesChanged(ENGINE, 2, 0, 1, is_resting=True))
    while not os.path.exists("go-on"):
        time.sleep(0.05)
    step(4, [], [], 2, "batch=4")  # in a later export: with no zero at its start, a series needs two for a rate
    record(events.LogitsCorrupted(ENGINE, 4, {"failed": 3}))
    for number in range(5, 25):  # enough for the cost model to price them
        record(events.DraftsVerified(ENGINE, 4, 1))
        step(number, [], [], 2, "batch=4", seconds=0.01)
    finish(HOLDER), finish("swapped"), finish("failed", "error")
    ordinary = [f"ordinary-{at}" for at in range(ORDINARY)]
    admit(ordinary, 25)
    for at, request in enumerate(ordinary):
        lease(request, 30) if at % 2 else finish(request)
    admit(["unread-again"], 25), lease("unread-again", 0.001)


start_up()
serve()
