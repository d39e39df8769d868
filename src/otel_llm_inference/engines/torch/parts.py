"""Where a compile's time goes. torch's own timers nest, so we note each hand-over instead."""

from collections.abc import Callable

from otel_llm_inference.capture.worker import compiles
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.schema import span


def _spent_in(part: str) -> Callable[[Call], Around]:
    def reader(call: Call) -> Around:
        if (compile := compiles.current()) and compile.parts:
            before = compile.parts[-1][0]
            compile.turn_to(part)
            yield
            compile.turn_to(before)

    return reader


def _captured(call: Call) -> Around:
    """Ahead of time, the real backend is called only after tracing is over."""
    yield
    if (compile := compiles.current()) and compile.parts:
        compile.turn_to(span.COMPILE_BACKEND)


HOOKS = [
    Hook(
        "torch.compile.backend",
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
        _spent_in(span.COMPILE_BACKEND),
    ),
    Hook(
        "torch.compile.aot_autograd",
        "torch._dynamo.backends.common:AotAutograd.__call__",
        _spent_in(span.COMPILE_AOT_AUTOGRAD),
    ),
    Hook(
        "torch.compile.lowering",
        "torch._functorch._aot_autograd.graph_compile:_aot_stage2b_compile_forward_or_inference",
        _spent_in(span.COMPILE_BACKEND),
        optional=True,
    ),
    Hook("torch.aot_compile.capture", "torch._dynamo.convert_frame:fullgraph_capture", _captured, optional=True),
]
