"""CuTeDSL: `cute.compile`, and the first call of a `cute.jit` function."""

from otel_llm_inference.engines.kernels import kernel
from otel_llm_inference.patching.hook import Around, Call, Hook


def _compile(call: Call) -> Around:
    with kernel.compiling("cutedsl", kernel.name_of(call["func"]), call):
        yield


def _on_first_call(call: Call) -> Around:
    with kernel.compiling("cutedsl", call.get("original_function_name") or call["function_name"], call):
        yield


# Optional, since CUTLASS's older Python interface has the same package name.
HOOKS = [
    Hook("cutedsl.compile", "cutlass.base_dsl.compiler:CompileCallable._compile", _compile, ("func",), optional=True),
    Hook(
        "cutedsl.jit",
        "cutlass.base_dsl.dsl:BaseDSL.compile_and_cache",
        _on_first_call,
        ("function_name",),
        optional=True,
    ),
]
