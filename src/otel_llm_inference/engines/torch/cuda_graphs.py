"""CUDA graph captures that no engine's adapter accounts for."""

from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference.capture import place
from otel_llm_inference.capture.worker import compiles
from otel_llm_inference.capture.worker.compiles import Compile
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.schema import attr

_open: WeakKeyDictionary[Any, tuple[ExitStack, Compile]] = WeakKeyDictionary()


def _enter(call: Call) -> Around:
    if guard("torch.cuda_graph.end").state in ("missing", "stopped"):  # nothing would end the compile
        return
    task = place.here().task
    # An engine that captures a model in pieces makes dozens of graphs for each size.
    if isinstance(task, Compile) or (task is not None and task.attributes.get(attr.PHASE) == "capture"):
        return
    with ExitStack() as stack:
        compile = stack.enter_context(compiles.compiling("cuda_graph", {}))
        yield
        compile.error = call.error
        if call.error is None:
            _open[call.instance] = stack.pop_all(), compile


def _exit(call: Call) -> Around:
    if opened := _open.pop(call.instance, None):
        stack, compile = opened
        with stack:
            yield
            compile.error = call.error or call.args[1]


HOOKS = [
    Hook("torch.cuda_graph.begin", "torch.cuda.graphs:graph.__enter__", _enter),
    Hook("torch.cuda_graph.end", "torch.cuda.graphs:graph.__exit__", _exit),
]
