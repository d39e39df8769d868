"""A step for each call of a compiled module, in a process where no other engine is at work."""

import itertools
import os
import sys
import time
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture import input_dump, place
from otel_llm_inference.capture.place import Place
from otel_llm_inference.capture.worker import compiles
from otel_llm_inference.journal.events import EngineSeen, StepExecuted, StepScheduled
from otel_llm_inference.patching import errors, patcher
from otel_llm_inference.patching.hook import Around, Call, Hook

_engines: dict[tuple[int, str], tuple[str, "itertools.count[int]"]] = {}  # by process and class


def _engine_of(module: Any) -> tuple[str, "itertools.count[int]"]:
    name = type(getattr(module, "_orig_mod", module)).__name__
    if (os.getpid(), name) not in _engines:
        input_dump.does_not_cover("a plain torch module")
        _engines.setdefault((os.getpid(), name), (os.urandom(8).hex(), itertools.count(1)))
    key, numbers = _engines[os.getpid(), name]
    launch.describe(EngineSeen(key, key, "torch", str(sys.modules["torch"].__version__), name))
    return key, numbers


def _batch_size(call: Call) -> int | None:
    tensor = sys.modules["torch"].Tensor
    for value in (*call.args, *call.kwargs.values()):
        if isinstance(value, tensor):
            return int(value.shape[0]) if type(value) is tensor and value.dim() > 1 and not value.is_nested else None
    return None


def _step(call: Call, module: Any) -> Around:
    if place.here() is not place.NOWHERE or compiles.home.engine is not None:
        return
    engine, numbers = _engine_of(module)
    number = next(numbers)
    launch.record(StepScheduled(engine, number, _batch_size(call), (), (), None, None))
    token, start = place.current.set(Place(engine, None, number, is_plain=True)), time.monotonic_ns()
    yield
    end = time.monotonic_ns()
    place.current.reset(token)
    failure = None if call.error is None else errors.while_serving(call.error)
    launch.record(StepExecuted(engine, number, 0, start, end, failure))


def _compiled_in_place(call: Call) -> Around:
    yield
    if call.error is None:
        module = call.instance
        patcher.apply_to_object(module, [Hook("torch.step", "_compiled_call_impl", lambda it: _step(it, module))])


HOOKS = [
    Hook("torch.step", "torch._dynamo.eval_frame:OptimizedModule.__call__", lambda call: _step(call, call.instance)),
    Hook("torch.step.in_place", "torch.nn.modules.module:Module.compile", _compiled_in_place),
]
