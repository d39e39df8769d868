"""TileLang: a `tilelang.jit` function's new variant, from the disk cache or not, and any other that it builds."""

from otel_llm_inference.engines.kernels import kernel
from otel_llm_inference.patching.hook import Around, Call, Hook


def _new_variant(call: Call) -> Around:
    function = call.instance.func
    with kernel.compiling("tilelang", kernel.name_of(getattr(function, "orig_func", function)), call) as compile:
        yield
        if call.error is None:
            compile.note_cache(hit=True)  # unless `_build` has noted a miss


def _build(call: Call) -> Around:
    with kernel.compiling("tilelang", call["tilelang_func"].attrs.get("global_symbol"), call) as compile:
        compile.note_cache(hit=False)
        yield


HOOKS = [
    Hook("tilelang.jit", "tilelang.jit:JITImpl.compile", _new_variant, optional=True),
    Hook(
        "tilelang.compile",
        "tilelang.jit.kernel:JITKernel._compile_and_create_adapter",
        _build,
        ("tilelang_func",),
        optional=True,
    ),
]
