"""Why a frame is compiled again, from the earlier variant that is most like this call.

torch gives the first guard that fails in each variant, the newest variant first. That one may be for another batch
altogether, and its guard a size that was warmed long ago.
"""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from otel_llm_inference.capture.worker import compiles, shapes
from otel_llm_inference.capture.worker.compiles import Compile
from otel_llm_inference.engines.torch import guards
from otel_llm_inference.schema import attr

MAX_ARGUMENTS = 128
MAX_CHANGES = 8


class _Argument(NamedTuple):
    """What is kept of one argument of a compiled frame."""

    name: str
    type: str
    value: int | None = None  # a constant's hash, or that of a tensor's dtype
    shape: str | None = None
    container: str | None = None  # the source of `*args` or `**kwargs`, whose guard notices one more or one fewer


@dataclass
class Variant:
    """One compiled version of a frame, with the arguments that it was compiled for."""

    id: str
    function: int  # one decorator's wrapper is the frame of many functions
    arguments: dict[str, _Argument]  # by their source, as torch's guards name it
    names: frozenset[str]  # the keys and attributes that a guard may quote
    shape: shapes.Shape | None = None
    shown_tensors: dict[str, str] = field(default_factory=dict)  # for those whose own name has a key that may be data
    guarded: set[str] = field(default_factory=set)
    failed_guards: dict[str, str] = field(default_factory=dict)  # by the earlier variant's id


compiling: WeakKeyDictionary[Compile, Variant] = WeakKeyDictionary()
_warmed: WeakKeyDictionary[CodeType, list[Variant]] = WeakKeyDictionary()


def arguments_of(code: CodeType, values: Mapping[str, Any]) -> dict[str, _Argument]:
    found: dict[str, _Argument] = {}
    for source, name, value, container in _spread(code, values):
        if len(found) == MAX_ARGUMENTS:
            break
        found[source] = _describe(name, value)._replace(container=container)
    return found


def names_in(codes: Iterable[CodeType], arguments: Iterable[str]) -> frozenset[str]:
    """The words that are written in this code, and the members of its `*args` and `**kwargs`, as guards quote them."""
    words = (word for code in codes for word in (*code.co_consts, *code.co_names))
    written = (repr(word) for word in words if type(word) is str and word.isidentifier())
    return frozenset((*written, *map(without_scope, arguments)))


def without_scope(source: str) -> str:
    """torch's `L['batch']` is the local variable `batch`."""
    return re.sub(r"\bL\['(\w+)'\]", r"\1", source)


def _spread(code: CodeType, values: Mapping[str, Any]) -> Iterator[tuple[str, str, Any, str | None]]:
    _, positional, keywords = inspect.getargs(code)
    for name, value in values.items():
        source = f"L[{name!r}]"
        if name == keywords and type(value) is dict:
            words = (key for key in value if re.fullmatch(r"\w{1,40}", key))  # any other may be a prompt
            yield from ((f"{source}[{key!r}]", key, value[key], source) for key in words)
        elif name == positional and type(value) is tuple:
            yield from ((f"{source}[{at}]", f"{name}[{at}]", each, source) for at, each in enumerate(value))
        else:
            yield source, name, value, None


def _describe(name: str, value: Any) -> _Argument:
    """Exact types only, so that none of the program's code runs."""
    kind = type(value)
    if kind is sys.modules["torch"].Tensor and not value.is_nested:
        return _Argument(name, "Tensor", hash(value.dtype), str(value.shape))
    if kind is bool or kind is int or kind is float or kind is str:
        return _Argument(name, kind.__name__, hash(value))
    return _Argument(name, "None" if value is None else kind.__name__[:60])


def note_guards(variant: Variant, sources: set[str]) -> None:
    """An argument that the code never looked at may change freely."""
    containers = {each.container for each in variant.arguments.values() if each.container}
    variant.guarded = sources & (variant.arguments.keys() | containers)


def _changes(new: Variant, old: Variant) -> list[str]:
    """A change of type comes first: it often brings other arguments with it."""
    changed, others = [], []
    for source, now in new.arguments.items():
        before = old.arguments.get(source)
        if before is None and now.container in old.guarded:
            others.append(f"{now.name} is passed, and was not")
        elif before is not None and before.type != now.type and source in old.guarded:
            changed.append(f"{now.name} is {now.type}, and was {before.type}")
    for source, before in old.arguments.items():
        if source not in new.arguments and before.container in old.guarded:
            others.append(f"{before.name} is not passed, and was")
    return changed + others


def _distance(new: Variant, old: Variant) -> tuple[float, ...]:
    pairs = [(new.arguments[each], old.arguments[each]) for each in new.arguments.keys() & old.guarded]
    values = sum(now.value != before.value for now, before in pairs)
    if new.shape and old.shape:
        tensors, sizes, gap = shapes.distance(new.shape, old.shape)
    else:  # nothing is traced at the recompile limit
        tensors, sizes, gap = 0, sum(now.shape != before.shape for now, before in pairs), 0
    # Of two that are as far off in size, one whose guard is about something else differs in that as well.
    differs_otherwise = not guards.is_about_size(new.failed_guards.get(old.id, ""))
    return len(_changes(new, old)), tensors, values + bool(sizes), sizes, differs_otherwise, gap


def explain(compile: Compile, new: Variant, frame: CodeType) -> None:
    """As with shapes, what was compiled late is no measure of what warm-up lacks."""
    of_frame = _warmed.setdefault(frame, [])
    warmed = [old for old in of_frame if old.function == new.function]
    tried = [old for old in warmed if old.id in new.failed_guards]
    nearest = min(tried or warmed, key=lambda old: _distance(new, old), default=None)
    changes = _changes(new, nearest) if nearest and tried else []
    if guard := new.failed_guards.get(nearest.id) if nearest and tried else _any_guard(new):
        compile.attributes[attr.COMPILE_GUARD] = guard
        changes = changes or guards.change_of_type(guard)
    if changes:
        compile.attributes[attr.COMPILE_CHANGES] = changes[:MAX_CHANGES]
    if compile.stage != "warmup" and new.shape and nearest and nearest.shape:
        if changes:  # the sizes in an object of another type are not the same dimensions
            compile.attributes[attr.NEAREST] = list(nearest.shape.text)
        else:
            compile.attributes |= shapes.explain_miss(new.shape, _shapes(warmed), nearest.shape)
            tensor, dot, dimension = str(compile.attributes.get(attr.MISS_DIMENSION)).rpartition(".")
            if tensor in new.shown_tensors:
                compile.attributes[attr.MISS_DIMENSION] = new.shown_tensors[tensor] + dot + dimension
    if compile.stage != "serving" and new.shape and len(of_frame) < compiles.MAX_REMEMBERED:
        new.failed_guards = {}
        of_frame.append(new)


def _any_guard(variant: Variant) -> str | None:
    return next(iter(variant.failed_guards.values()), None)


def _shapes(variants: Sequence[Variant]) -> list[shapes.Shape]:
    return [each.shape for each in variants if each.shape]
