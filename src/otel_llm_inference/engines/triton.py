"""Triton's just-in-time compiles. Its own hook slots hold one function each, so they are left to the engine."""

from otel_llm_inference.facts import AttributeValue
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.probes import compiles, misses, shapes
from otel_llm_inference.schema import attr


def _specialisation(call: Call) -> misses.Shape:
    names = call.instance.arg_names
    constants = {names[path[0]]: value for path, value in call["constexprs"].items() if isinstance(value, int)}
    types = [str(kind)[:40] for kind in call["signature"].values() if kind != "constexpr"]
    text = shapes.fold([*types, *(f"{name}={value}" for name, value in constants.items())])
    return misses.Shape({name: int(value) for name, value in constants.items() if value >= 0}, text)


def _compile(call: Call) -> Around:
    code, shape = call.instance.fn.__code__, _specialisation(call)
    known: dict[str, AttributeValue] = {**compiles.source_of(code), attr.COMPILE_INPUTS: shape.text}
    with compiles.compiling("triton", known) as compile:
        compile.compare_with_warmed(code, shape)
        yield
        compile.error = call.error
        if type(call.result).__name__ == "CompiledKernel":
            compile.note_cache(hit=True)  # unless `_lower` has noted a miss
        elif call.error is None:  # cancelled by a hook, or handed to another thread
            compile.counted = call.result is not None


def _lower(call: Call) -> None:
    if compile := compiles.current():
        compile.note_cache(hit=False)


HOOKS = [
    Hook(
        "triton.compile",
        "triton.runtime.jit:JITFunction._do_compile",
        _compile,
        ("signature", "constexprs"),
        optional=True,
    ),
    Hook("triton.compile.cache", "triton.compiler.compiler:ASTSource.make_ir", _lower, optional=True),
]
