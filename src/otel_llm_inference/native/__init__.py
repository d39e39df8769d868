"""The optional C extension: the code that runs in every step. Each part has a twin in Python, which is its fallback.

A hook runs on caches that the engine's own work has emptied, so it costs as much as the distinct code that it touches.
"""

import os
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

OFF_VARIABLE = "_OTEL_LLM_INFERENCE_NO_EXTENSION"
_T = TypeVar("_T")

extension: Any = None
if not os.environ.get(OFF_VARIABLE):
    with suppress(ImportError):  # there was no compiler when the package was built
        extension = import_module(f"{__name__}._speedups")


def choose(twin: _T) -> _T:
    """The extension's function or class of the same name, if there is an extension."""
    return twin if extension is None else getattr(extension, twin.__name__)  # type: ignore[attr-defined]


def has(member: object) -> bool:
    return extension is not None and getattr(extension, getattr(member, "__name__", ""), extension) is member
