"""Applies hooks when their modules are imported, and takes them off again."""

import inspect
import sys
from collections.abc import Iterable
from functools import partial
from importlib.machinery import PathFinder
from types import FunctionType
from typing import Any

import wrapt

from otel_llm_inference import native
from otel_llm_inference.capture.patching import guard as guards
from otel_llm_inference.capture.patching.guard import guard
from otel_llm_inference.capture.patching.hook import Hook, awaiting_watcher, positions, watcher
from otel_llm_inference.capture.patching.hot import Hot, HotMethod
from otel_llm_inference.capture.patching.imports import stop_waiting, when_imported
from otel_llm_inference.capture.patching.wrapper import Wrapper

_applied: dict[tuple[Any, Hook], tuple[str, Any]] = {}
_awaited: set[Hook] = set()


def apply_on_import(hooks: Iterable[Hook]) -> None:
    for hook in hooks:
        module, _, path = hook.target.partition(":")
        _awaited.add(hook)
        when_imported(module, hook.name, partial(_apply, hook, path, None))


def apply_to_class_of(instance: object, hooks: Iterable[Hook]) -> None:
    """Hook the concrete class, so that a plugin's overrides are seen, and seen once."""
    for hook in hooks:
        _apply(hook, hook.target, type(instance), type(instance))


def apply_to_object(instance: object, hooks: Iterable[Hook]) -> None:
    """Hook one object alone. The hooks go when it does: keeping a list of them would keep it alive."""
    for hook in hooks:
        _wrap(hook, hook.target, None, instance)


def _apply(hook: Hook, path: str, only: type | None, holder: Any) -> None:
    _awaited.discard(hook)
    if (holder, hook) not in _applied and (handle := _wrap(hook, path, only, holder)) is not None:
        _applied[holder, hook] = path, handle


def _wrap(hook: Hook, path: str, only: type | None, holder: Any) -> Any:
    try:
        parent, name, original = wrapt.resolve_path(holder, path)
        parameters = positions(
            getattr(original, "__func__", original),
            is_method=inspect.ismethod(original)
            or (inspect.isclass(parent) and not isinstance(original, staticmethod)),
        )
    except (AttributeError, TypeError, ValueError):
        _report_missing(hook, f"{getattr(holder, '__name__', type(holder).__name__)} has no function {path}")
        return None
    if absent := [name for name in hook.needs if name not in parameters]:
        _report_missing(hook, f"{path} has no parameter {', '.join(absent)}")
        return None
    # Not `isfunction`, which takes another wrapt wrapper for one. That has to be bound to learn its instance.
    is_plain = (type(original) is FunctionType or native.has(type(original))) and not hook.awaited
    if is_plain and inspect.isclass(parent) and isinstance(hook.reader, Hot):
        handle: Any = HotMethod(parent, name, original, hook.reader, guard(hook.name), only)
    else:
        watched = hook.reader, guard(hook.name), parameters
        wrapper = awaiting_watcher(*watched) if hook.awaited else watcher(*watched, only)
        handle = wrapt.wrap_object(holder, path, Wrapper, (wrapper,))
    guard(hook.name).applied()
    return handle


def _report_missing(hook: Hook, cause: str) -> None:
    if not hook.optional:
        guard(hook.name).missing(cause)


def report_moved_modules() -> None:
    """A hook on a module that no longer exists would otherwise wait for its import in silence."""
    for hook in list(_awaited):
        module = hook.target.partition(":")[0]
        if not _exists(module):
            _awaited.discard(hook)
            _report_missing(hook, f"there is no module {module}")


def _exists(module: str) -> bool:
    """Look on disk only: `importlib.util.find_spec` would import the parent packages."""
    package, *parts = module.split(".")
    path = list(getattr(sys.modules.get(package), "__path__", ()))
    for part in parts:
        spec = PathFinder.find_spec(part, path)
        if spec is None:
            return False
        path = list(spec.submodule_search_locations or ())
    return True


def remove_all() -> None:
    stop_waiting()
    guards.reset()
    for (holder, hook), (path, handle) in reversed(_applied.items()):
        if type(handle) is HotMethod:
            handle.remove()
            continue
        try:
            wrapt.unwrap_object(holder, path, handle, missing_ok=True)
        except wrapt.WrapperNotOutermostError:
            guard(hook.name).stopped = True  # someone has wrapped our wrapper: leave it, as a pass-through
    _applied.clear()
    _awaited.clear()
