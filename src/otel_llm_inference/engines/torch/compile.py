"""torch.compile, whatever the backend. The backend object is never touched: torch guards on its identity."""

import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from otel_llm_inference.capture.worker import compiles
from otel_llm_inference.capture.worker.compiles import Compile
from otel_llm_inference.engines.torch import graphs, guards, variants
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.schema import attr, span

REASON_CHARACTERS = 1500
_CACHE_COUNTERS = {"inductor": "fxgraph_cache", "aot_autograd": "autograd_cache"}
MAX_LAYERS = 16
_PASSES_ALL_ON = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_USUAL_NAMES = frozenset({"f", "fn", "func", "function", "wrapped"})


def code_under(code: CodeType, closure: Sequence[CellType] | None) -> CodeType:
    """The code that a user would name, when the frame that torch compiles is a decorator's wrapper.

    torch hands over a frame's code and cells, but not its function, and so no `__wrapped__`.
    """
    inner = _held(code, closure)
    for _ in range(MAX_LAYERS):
        if isinstance(inner, MethodType):
            inner = inner.__func__
        elif isinstance(inner, FunctionType):
            code = inner.__code__
            inner = vars(inner).get("__wrapped__", _held(code, inner.__closure__))
        elif isinstance(inner, partial):
            inner = inner.func
        elif isinstance(inner, sys.modules["torch"].nn.Module):
            inner = type(inner).forward
        else:
            break
    return code


def _held(code: CodeType, closure: Sequence[CellType] | None) -> Any:
    """What a function of `*args, **kwargs` passes them on to, if there is no doubt."""
    if code.co_flags & _PASSES_ALL_ON != _PASSES_ALL_ON:
        return None
    kinds, held = (FunctionType, MethodType, partial, sys.modules["torch"].nn.Module), {}
    for name, cell in zip(code.co_freevars, closure or (), strict=False):
        with suppress(ValueError):  # an empty cell
            if isinstance(cell.cell_contents, kinds):
                held[name] = cell.cell_contents
    names = held.keys() & _USUAL_NAMES or held.keys()
    return held[next(iter(names))] if len(names) == 1 else None


def _backend_name(backend: Any) -> str:
    for _ in range(8):
        inner = backend.func if isinstance(backend, partial) else getattr(backend, "_torchdynamo_orig_backend", None)
        if inner is None:
            break
        backend = inner
    name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", None) or type(backend).__name__
    return _without_address(str(name))


def _without_address(name: str) -> str:
    """torch names a callable object by its repr."""
    described = re.search(r"<(?:function |bound method )?(?:[\w<>]+\.)*([\w<>]+) ", name)
    return described[1] if described else name


def _cache_lookups() -> tuple[int, int]:
    counters = sys.modules["torch._dynamo.utils"].counters
    hits, misses = (
        sum(counters.get(group, {}).get(f"{cache}_{outcome}", 0) for group, cache in _CACHE_COUNTERS.items())
        for outcome in ("hit", "miss")
    )
    return hits, misses


@contextmanager
def _compiling(kind: str, known: dict[str, AttributeValue]) -> Iterator[Compile]:
    hits, misses = _cache_lookups()
    with compiles.compiling(kind, known) as compile:
        compile.turn_to(span.COMPILE_DYNAMO)
        yield compile
        hits_now, misses_now = _cache_lookups()
        if hits_now > hits or misses_now > misses:
            compile.note_cache(hit=misses_now == misses)


def _frame(call: Call) -> Around:
    code = call["code"]
    function = code_under(code, call.get("closure"))
    arguments = variants.arguments_of(code, call["locals"])
    names = variants.names_in((code, function), arguments)
    variant = variants.Variant(str(call["compile_id"]), id(function), arguments, names)
    known: dict[str, AttributeValue] = {
        **compiles.source_of(function),
        attr.COMPILE_BACKEND: _backend_name(call["compiler_fn"]),
        attr.COMPILE_ID: variant.id,
    }
    with _compiling("dynamo", known) as compile:
        variants.compiling[compile] = variant
        yield
        gave_up = isinstance(call.error, sys.modules["torch._dynamo.exc"].Unsupported) and not call["one_graph"]
        if limit := _limit_reached(call.error):
            compile.attributes[attr.COMPILE_LIMIT] = limit
        if gave_up and _hit_limit(call.error):
            compile.attributes[attr.COMPILE_OUTCOME] = "limit"
        elif gave_up:  # the caller's code runs all the same
            compile.attributes[attr.COMPILE_OUTCOME] = "eager"
            compile.attributes |= compiles.source_of(code)  # what a wrapper calls may still be compiled
            graphs.note_break(compile, str(call.error), getattr(call.error, "real_stack", None))
        elif call.error is not None:
            compile.error = call.error
        else:
            compile.counted = getattr(call.result, "guarded_code", call.result) is not None
        variants.explain(compile, variant, code)


def _hit_limit(error: object) -> bool:
    return "recompile limit" in str(getattr(error, "gb_type", "")) or "LimitExceeded" in type(error).__name__


def _limit_reached(error: BaseException | None) -> str | None:
    """Where torch may not fall back, it raises another error from the one that names the limit."""
    for each in filter(_hit_limit, (error, getattr(error, "__cause__", None))):
        if name := re.search(r"\w*(?:recompile|cache_size)_limit\b", str(each)):
            return f"{name[0]}={getattr(sys.modules['torch._dynamo.config'], name[0], '?')}"
    return None


def _ahead_of_time(call: Call) -> Around:
    model = call["model"]
    known: dict[str, AttributeValue] = {
        attr.FUNCTION: getattr(model, "__qualname__", type(model).__qualname__),
        attr.COMPILE_BACKEND: _backend_name(call["backend"]),
    }
    with _compiling("aot", known) as compile:
        yield
        compile.error = call.error


def _load(call: Call) -> Around:
    engines_own = compiles.current()  # an engine may still reject what is loaded, so its adapter opens the span
    with nullcontext(engines_own) if engines_own else compiles.compiling("aot_load", {}) as compile:
        yield
        compile.error = call.error
        compile.note_cache(hit=call.error is None)
        if artifacts := getattr(call.result, "_artifacts", None):
            compile.attributes[attr.FUNCTION] = artifacts.original_code.co_qualname
            compile.attributes[attr.COMPILE_BACKEND] = _without_address(str(artifacts.backend_name))


def _graph_lookup(call: Call) -> Around:
    yield
    if (compile := compiles.current()) and call.error is None and attr.CACHE_KEY not in compile.attributes:
        compile.attributes[attr.CACHE_KEY] = str(call["key"])
        if call.result[1].get("cache_status_detailed") == "guard_miss":
            compile.attributes[attr.CACHE_MISS_REASON] = "guard_failed"


def _failed_guards(call: Call) -> Around:
    yield
    if (compile := compiles.current()) and call.result:
        variant = variants.compiling.get(compile)
        reasons = [guards.without_values(reason, variant.names if variant else ()) for reason in call.result]
        compile.attributes[attr.COMPILE_REASON] = "\n".join(reasons)[:REASON_CHARACTERS]
        if variant:
            variant.failed_guards = guards.by_variant(reasons)


_CONVERT = "torch._dynamo.convert_frame"
HOOKS = [
    Hook("torch.compile", f"{_CONVERT}:_compile", _frame, ("code", "locals", "compiler_fn", "one_graph", "compile_id")),
    Hook("torch.compile.reason", f"{_CONVERT}:get_and_maybe_log_recompilation_reasons", _failed_guards),
    Hook(
        "torch.compile.cache",
        "torch._inductor.codecache:FxGraphCache.load_with_key",
        _graph_lookup,
        ("key",),
        optional=True,
    ),
    Hook(
        "torch.aot_compile",
        "torch._dynamo.aot_compile:aot_compile_fullgraph",
        _ahead_of_time,
        ("model", "backend"),
        optional=True,
    ),
    Hook("torch.aot_load", "torch.compiler:load_compiled_function", _load, optional=True),
]
