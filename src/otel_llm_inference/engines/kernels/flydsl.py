"""FlyDSL, on ROCm. It calls its compiler only when its caches have missed."""

from otel_llm_inference.engines.kernels import kernel
from otel_llm_inference.patching.hook import Around, Call, Hook


def _compile(call: Call) -> Around:
    with kernel.compiling("flydsl", call.get("func_name"), call):
        yield


HOOKS = [Hook("flydsl.compile", "flydsl.compiler.jit_function:MlirCompiler.compile", _compile, optional=True)]
