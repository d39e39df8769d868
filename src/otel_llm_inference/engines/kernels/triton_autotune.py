"""Triton's autotuning. `Autotuner.run` is called at every launch, so one tuning is told from its benchmarks instead."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference.capture.worker import compiles, shapes
from otel_llm_inference.capture.worker.compiles import Compile
from otel_llm_inference.engines.kernels import kernel
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.schema import attr

_MODULE = "triton.runtime.autotuner"


@dataclass
class _Tuning:
    """One autotuning that is under way."""

    benchmarks_left: int
    opened: tuple[ExitStack, Compile] | None = None


class _ThisThread(threading.local):
    """The autotunings that are under way on this thread."""

    def __init__(self) -> None:
        self.tunings: WeakKeyDictionary[Any, _Tuning] = WeakKeyDictionary()


_here = _ThisThread()


def _configs_chosen(call: Call) -> Around:
    yield
    # A subclass may stop early, and a compile that never ended would hide every later stall.
    if call.error is None and type(call.instance).__module__ == _MODULE:
        _here.tunings[call.instance] = _Tuning(len(call.result))


def _benchmark(call: Call) -> Around:
    tuning = _here.tunings.pop(call.instance, None) or _Tuning(1)
    stack, compile = tuning.opened or _begin(call)
    with stack:
        yield
        compile.error = call.error
        if call.error is None and tuning.benchmarks_left > 1:
            _here.tunings[call.instance] = _Tuning(tuning.benchmarks_left - 1, (stack.pop_all(), compile))


def _begin(call: Call) -> tuple[ExitStack, Compile]:
    tuner = call.instance
    arguments, code = {**(tuner.nargs or {}), **call.kwargs}, tuner.base_fn.__code__
    keys = [name for name in tuner.keys if not kernel.may_be_token(name)]
    sizes = {name: value for name in keys if type(value := arguments.get(name)) is int and value >= 0}
    shape = shapes.Shape(sizes, [f"{name}={value}" for name, value in sizes.items()])
    known: dict[str, AttributeValue] = {**compiles.source_of(code), attr.COMPILE_INPUTS: shape.text}
    with ExitStack() as stack:
        compile = stack.enter_context(compiles.compiling("triton_autotune", known))
        compile.compare_with_warmed(code, shape)
        return stack.pop_all(), compile


HOOKS = [
    Hook("triton.autotune", f"{_MODULE}:Autotuner._bench", _benchmark, optional=True),
    Hook("triton.autotune.configs", f"{_MODULE}:Autotuner.prune_configs", _configs_chosen, optional=True),
]
