"""Triton's just-in-time compiles. Its own hook slots hold one function each, so they are left to the engine."""

import sys
from collections import deque
from types import CodeType
from typing import NamedTuple
from weakref import WeakKeyDictionary, finalize

from otel_llm_inference.capture import place
from otel_llm_inference.capture.worker import compiles, shapes
from otel_llm_inference.engines.kernels import kernel, triton_autotune
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.patching import call_stack
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.schema import attr

MAX_REMEMBERED = 256
MAX_DIFFERENCES = 8
_variants: WeakKeyDictionary[CodeType, deque[dict[str, str]]] = WeakKeyDictionary()


class _Order(NamedTuple):
    """A compile as it was asked for. Under `AsyncCompileMode` a thread of a pool carries it out later."""

    code: CodeType
    shape: shapes.Shape
    known: dict[str, AttributeValue]
    place: place.Place
    stack: list[call_stack.Frame]
    signature: object  # kept, so that no other object takes its id


_submitted: dict[int, _Order] = {}  # by the id of the signature, which the pool's thread is given too


def _variant(call: Call) -> dict[str, str]:
    """All that Triton compiles anew for: types, constants, and whether a number or an address is a multiple of 16."""
    names, options = call.instance.arg_names, call["options"]
    variant = {name: str(kind)[:40] for name, kind in call["signature"].items()}
    for (at, *inside), value in call["constexprs"].items():
        if not inside:
            variant[names[at]] = str(value)[:40]
    for (at, *inside), marks in call["attrs"].items():
        if not inside and call["signature"][names[at]].startswith(("i", "u", "*")):
            is_multiple = any(name == "tt.divisibility" for name, _ in marks)
            variant[names[at]] += " (a multiple of 16)" if is_multiple else " (no multiple of 16)"
    return variant | {name: str(getattr(options, name, None)) for name in ("num_warps", "num_stages")}


def _change(name: str, now: str, before: str | None) -> str:
    return f"{name} has another value" if kernel.may_be_token(name) else f"{name} is {now}, and was {before}"


def _reason(code: CodeType, variant: dict[str, str]) -> dict[str, AttributeValue]:
    earlier = _variants.setdefault(code, deque(maxlen=MAX_REMEMBERED))
    differences = (
        [_change(name, now, old.get(name)) for name, now in variant.items() if old.get(name) != now] for old in earlier
    )
    fewest = min(differences, key=len, default=None)
    earlier.append(variant)
    changes = (fewest or [])[:MAX_DIFFERENCES]
    return {attr.COMPILE_REASON: "; ".join(changes), attr.COMPILE_CHANGES: changes} if changes else {}


def _specialisation(call: Call) -> shapes.Shape:
    names = call.instance.arg_names
    constants = {names[path[0]]: value for path, value in call["constexprs"].items() if isinstance(value, int)}
    constants = {name: value for name, value in constants.items() if not kernel.may_be_token(name)}
    types = [str(kind)[:40] for kind in call["signature"].values() if kind != "constexpr"]
    text = shapes.fold([*types, *(f"{name}={value}" for name, value in constants.items())])
    return shapes.Shape({name: int(value) for name, value in constants.items() if value >= 0}, text)


def _compile(call: Call) -> Around:
    code, shape = call.instance.fn.__code__, _specialisation(call)
    known: dict[str, AttributeValue] = {**compiles.source_of(code), attr.COMPILE_INPUTS: shape.text}
    known |= _reason(code, _variant(call))
    order = _Order(code, shape, known, place.here(), call_stack.capture(), call["signature"])
    if not _is_pooled():
        yield from _carry_out(order, call)
        return
    _submitted[key := id(order.signature)] = order
    yield
    if call.result is None:
        del _submitted[key]
    else:  # Triton may never run this order, since it gives a repeated one the future of the first
        finalize(call.result, _submitted.pop, key, None)


def _is_pooled() -> bool:
    pooling = sys.modules.get("triton.runtime._async_compile")
    return pooling is not None and pooling.active_mode.get() is not None


def _compile_in_pool(call: Call) -> Around:
    if (order := _submitted.get(id(getattr(call.first, "signature", None)))) is not None:
        token = place.current.set(order.place)
        try:
            yield from _carry_out(order, call)
        finally:
            place.current.reset(token)


def _carry_out(order: _Order, call: Call) -> Around:
    with compiles.compiling("triton", order.known, order.stack) as compile:
        compile.compare_with_warmed(order.code, order.shape)
        yield
        compile.error = call.error
        if type(call.result).__name__ == "CompiledKernel":
            compile.note_cache(hit=True)  # unless `_lower` has noted a miss
            compile.attributes[attr.CACHE_KEY] = str(call.result.hash)
        elif call.error is None:  # cancelled by a hook
            compile.counted = call.result is not None


def _lower(call: Call) -> None:
    if compile := compiles.current():
        compile.note_cache(hit=False)


HOOKS = [
    Hook(
        "triton.compile",
        "triton.runtime.jit:JITFunction._do_compile",
        _compile,
        ("signature", "constexprs", "options", "attrs"),
        optional=True,
    ),
    Hook("triton.compile.pooled", "triton.compiler:compile", _compile_in_pool, optional=True),
    Hook("triton.compile.cache", "triton.compiler.compiler:ASTSource.make_ir", _lower, optional=True),
    *triton_autotune.HOOKS,
]
