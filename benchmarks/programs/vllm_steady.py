"""Times our hooks in decode steps: a clock outside each hook, less one inside it, less the same with no hooks."""

import itertools
import json
import statistics
import time

from rig_engine import ARGUMENTS
from rig_worker import RigWorker
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from otel_llm_inference import LLMInferenceInstrumentor

STEPS = 192
spent = 0


def timed(function, sign):
    def call(*args, **kwargs):
        global spent
        start = time.perf_counter_ns()
        result = function(*args, **kwargs)
        spent += sign * (time.perf_counter_ns() - start)
        return result

    return call


def named_for(kind):
    """As methods that are written in the class are, which get the extension's wrapper."""
    for name, method in vars(kind).items():
        if callable(method):
            method.__qualname__ = f"{kind.__name__}.{name}"
    return kind


@named_for
class TimedScheduler(AsyncScheduler):
    schedule = timed(AsyncScheduler.schedule, -1)
    update_from_output = timed(AsyncScheduler.update_from_output, -1)


@named_for
class TimedWorker(RigWorker):
    execute_model = timed(RigWorker.execute_model, -1)
    sample_tokens = timed(RigWorker.sample_tokens, -1)


def microseconds_a_step(batch, spread, step_ms):
    """With prompts of equal length, most steps fill no block. Spread out, one request in 16 gains one in each."""
    global spent
    names = [f"request-{at:08}" for at in range(batch)]
    for at, name in enumerate(names):
        prompt = {"prompt_token_ids": [3 + at] * (80 + spread * at % 16)}
        engine.add_request(name, prompt, SamplingParams(max_tokens=900, ignore_eos=True, detokenize=False))
    wrapper = core.model_executor.driver_worker
    wrapper.worker.options["step_ms"] = step_ms
    hooked = [(core.scheduler, "schedule"), (core.scheduler, "update_from_output")]
    hooked += [(wrapper, "execute_model"), (wrapper.worker, "sample_tokens")]
    for holder, name in hooked:
        setattr(holder, name, timed(getattr(holder, name), 1))
    times = []
    for _ in range(STEPS):
        spent = 0
        engine.step()
        times.append(spent / 1000)
    for holder, name in hooked:
        delattr(holder, name)
    engine.abort_request(names)
    return statistics.median(times[16:])


def measure():
    cases = itertools.product((1, 64, 256), (0, 1), (10, 0))
    return {" ".join(map(str, case)): microseconds_a_step(*case) for case in cases}


classes = {"scheduler_cls": TimedScheduler, "worker_cls": "__main__.TimedWorker"}
options = {"block_size": 16, "num_gpu_blocks_override": 8192}
engine = LLMEngine.from_engine_args(EngineArgs(**ARGUMENTS | classes | options))
core = engine.engine_core.engine_core
ours = measure()
LLMInferenceInstrumentor().uninstrument()
print("RESULT", json.dumps({case: ours[case] - plain for case, plain in measure().items()}))
