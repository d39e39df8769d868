"""Samples a thread's stack while collections give up the GIL, as a tensor's finalizer does."""

import gc
import json
import threading
import time

from otel_llm_inference.launch import stack_sampler

SAMPLES = 2000
stacks, gc_states = [], set()


def give_up_the_gil(phase, details):
    if threading.current_thread() is sampler:
        time.sleep(0.00001)


def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)


def overwrite(depth, a=1.5, b=2.5, c=3.5):
    """Its frames lie where those of `descend` did, at other offsets."""
    return overwrite(depth - 1) if depth else time.sleep(0)


def sample():
    for at in range(SAMPLES):
        gc.set_threshold(1 + at % 7)
        stacks.extend(stack_sampler.sample())


sampler = threading.Thread(target=sample)
gc.callbacks.append(give_up_the_gil)
sampler.start()
while sampler.is_alive():
    for depth in range(9):
        descend(depth)
        overwrite(depth)
        gc_states.add(gc.isenabled())
functions = {function for stack in stacks for *_, function in stack.frames}
print(json.dumps({"missed": SAMPLES - len(stacks), "functions": sorted(functions), "gc_states": sorted(gc_states)}))
