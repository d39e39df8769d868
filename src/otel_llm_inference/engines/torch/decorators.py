"""The function that a user would name, when the frame that torch compiles is a decorator's wrapper."""

import inspect
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

MAX_LAYERS = 16
_PASSES_ALL_ON = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_USUAL_NAMES = frozenset({"f", "fn", "func", "function", "wrapped"})


def code_under(code: CodeType, closure: Sequence[CellType] | None) -> CodeType:
    """torch hands over a frame's code and cells, but not its function, and so no `__wrapped__`."""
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
