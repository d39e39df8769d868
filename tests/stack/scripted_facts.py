"""A stand-in engine: scripted facts through the real reporter, for what needs a GPU, V0 or a fault.

Arguments: its model's name, the id of the request that holds 7 blocks, and how many ordinary requests follow.
"""

import os
import sys
import time

from otel_llm_inference import facts, ids, launch
from otel_llm_inference.launch import emit
from otel_llm_inference.schema import attr, span

ENGINE = ids.new_trace().trace_id.to_bytes(16).hex()
MODEL, HOLDER, ORDINARY = sys.argv[1], sys.argv[2], int(sys.argv[3])
now = time.monotonic_ns


def compile_graph(parent, stage, step, outcome):
    own = ids.child_of(parent)
    emit(facts.CompileBegan(*own, parent.span_id, now(), "dynamo", stage, ENGINE, 0, step, {attr.FUNCTION: "f"}))
    emit(facts.CompileEnded(own.span_id, True, {attr.COMPILE_OUTCOME: outcome}, None))


def start_up():
    root = ids.new_trace()
    launch.describe(facts.EngineSeen(ENGINE, ENGINE, "scripted", "1", MODEL))
    emit(facts.HookChanged("scripted.capture", "missing"))
    emit(facts.StartupBegan(*root, now()))
    phase = ids.child_of(root)
    emit(facts.TaskBegan(*phase, root.span_id, span.WARMUP_PHASE, now(), ENGINE, 0))
    compile_graph(phase, "warmup", None, "compiled")
    for shape in "batch=4", "batch=8":
        emit(facts.BucketWarmed(ENGINE, 0, "decode", shape, 10**9))
    emit(facts.TaskEnded(phase.span_id, now(), {attr.PHASE: "decode"}, None))
    emit(facts.StartupEnded(root.trace_id, ENGINE, None))


def step(number, joined, left, size, bucket, compiles=False):
    start = now()
    emit(facts.StepScheduled(ENGINE, number, size, joined, left, 10 * len(joined), size - len(joined)))
    if compiles:
        compile_graph(ids.of_step(ENGINE, number), "serving", number, "limit")
    emit(facts.StepExecuted(ENGINE, number, 0, start, now(), None, [("decode", bucket, 4, 1)]))
    emit(facts.StepCompleted(ENGINE, number, joined, left, size))


def admit(requests, number):
    for request in requests:
        emit(facts.RequestQueued(ENGINE, request, "text_completion", 10, 2))
        emit(facts.RequestAdmitted(ENGINE, request, number, 0))


def finish(request, reason="length"):
    emit(facts.HoldingsChanged(ENGINE, {request: (0, 0, 0)}))
    emit(facts.RequestFinished(ENGINE, request, reason, 2, 11))


def serve():
    emit(facts.QueuesChanged(ENGINE, 2, 0, 1))
    admit(["delayed"], 1)
    step(1, ["delayed"], [], 1, "batch=1", compiles=True)
    finish("delayed")
    batch = [HOLDER, "swapped", "failed"]
    admit(batch, 2)
    step(2, batch, ["delayed"], 3, "batch=4")
    emit(facts.RequestPreempted(ENGINE, "swapped", 3, "swap", 11, 2, HOLDER, 7))
    emit(facts.HoldingsChanged(ENGINE, {HOLDER: (7, 0, 0), "failed": (3, 0, 0), "swapped": (0, 0, 2)}))
    emit(facts.PoolChanged(ENGINE, "device", 10, 0, 54, 0))
    emit(facts.PoolChanged(ENGINE, "host", 2, 0, 6, 0))
    step(3, [], ["swapped"], 2, None)
    while not os.path.exists("go-on"):
        time.sleep(0.05)
    finish(HOLDER), finish("swapped"), finish("failed", "error")
    ordinary = [f"ordinary-{at}" for at in range(ORDINARY)]
    admit(ordinary, 4)
    for request in ordinary:
        finish(request)


start_up()
serve()
