"""Adapters that other packages register by entry point."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import EntryPoint
from types import ModuleType

from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.imports import when_imported

try:  # the launcher has already paid for this one's scan of the installed packages
    from opentelemetry.util._importlib_metadata import entry_points
except ImportError:
    from importlib.metadata import entry_points  # type: ignore[assignment]

GROUP = "otel_llm_inference.adapters"

_undoers: list[tuple[str, Callable[[], object]]] = []


def install() -> None:
    """An entry point's name is the module to wait for, and its function is called with that module."""
    for entry in entry_points(group=GROUP):
        when_imported(entry.name, f"adapter.{entry.name}", partial(_apply, entry))


def _apply(entry: EntryPoint, module: ModuleType) -> None:
    undo = entry.load()(module)
    guard(f"adapter.{entry.name}").applied()
    if callable(undo):
        _undoers.append((f"adapter.{entry.name}", undo))


def uninstall() -> None:
    while _undoers:
        name, undo = _undoers.pop()
        guard(name).run(undo)
