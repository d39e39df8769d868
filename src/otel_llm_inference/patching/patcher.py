"""Applies hooks when their modules are imported, and takes them off again."""

import inspect
import sys
from collections.abc import Iterable
from functools import partial
from importlib.machinery import PathFinder
from typing import Any

import wrapt

from otel_llm_inference.patching import guard as guards
from otel_llm_inference.patching import wrapper
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hook import Hook, awaiting_watcher, positions, watcher
from otel_llm_inference.patching.hot import Hot, HotMethod
from otel_llm_inference.patching.imports import stop_waiting, when_imported
from otel_llm_inference.patching.wrapper import Slot

_applied: dict[tuple[Any, Hook], Slot] = {}
_awaited: set[Hook] = set()
_watched: dict[Hook, dict[type, list[type]]] = {}  # by the class that has the method, those whose calls of it are read


def apply_on_import(hooks: Iterable[Hook]) -> None:
    for hook in hooks:
        module, _, path = hook.target.partition(":")
        _awaited.add(hook)
        when_imported(module, hook.name, partial(_apply, hook, path, None))


def apply_to_class_of(instance: object, hooks: Iterable[Hook]) -> None:
    """Hook the methods that the concrete class uses, so that a plugin's overrides are seen, and seen once.

    An inherited method is hooked where it is defined, so that it stays an inherited one.
    """
    kind = type(instance)
    for hook in hooks:
        by_owner = _watched.setdefault(hook, {})
        if not any(kind in kinds for kinds in by_owner.values()):
            owner = next((each for each in kind.__mro__ if hook.target in vars(each)), kind)
            by_owner.setdefault(owner, []).append(kind)
            _apply(hook, hook.target, by_owner[owner], owner)


def apply_to_class(owner: type, hooks: Iterable[Hook]) -> None:
    """Hook a class's own methods, for instances of its subclasses too."""
    for hook in hooks:
        _apply(hook, hook.target, None, owner)


def apply_to_object(instance: object, hooks: Iterable[Hook]) -> None:
    """Hook one object alone. The hooks go when it does: keeping a list of them would keep it alive."""
    for hook in hooks:
        _wrap(hook, hook.target, None, instance)


def _apply(hook: Hook, path: str, only: list[type] | None, holder: Any) -> None:
    _awaited.discard(hook)
    if (holder, hook) not in _applied and (slot := _wrap(hook, path, only, holder)) is not None:
        _applied[holder, hook] = slot


def _wrap(hook: Hook, path: str, only: list[type] | None, holder: Any) -> Slot | None:
    try:
        parent: Any
        parent, name, original = wrapt.resolve_path(holder, path)
        function = getattr(original, "__func__", original)
        is_method = inspect.ismethod(original) or (inspect.isclass(parent) and not isinstance(original, staticmethod))
        parameters = positions(function, is_method)
    except (AttributeError, TypeError, ValueError):
        _report_missing(hook, f"{getattr(holder, '__name__', type(holder).__name__)} has no function {path}")
        return None
    if absent := [name for name in hook.needs if name not in parameters]:
        _report_missing(hook, f"{path} has no parameter {', '.join(absent)}")
        return None
    if isinstance(hook.reader, Hot) and not hook.awaited and HotMethod.suits(parent, name, original, hook.reader):
        slot: Slot = HotMethod(parent, name, original, hook.reader, guard(hook.name), only)
    else:
        is_unbound = is_method and wrapper.plain_function(parent, original) is not None
        receiver = next(iter(inspect.signature(function).parameters), "self") if is_unbound else None
        watched = hook.reader, guard(hook.name), parameters
        watch = awaiting_watcher(*watched, receiver) if hook.awaited else watcher(*watched, only, receiver)
        slot = wrapper.wrap(parent, name, original, watch, hook.traced)
    guard(hook.name).applied()
    return slot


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
    for slot in reversed(_applied.values()):
        slot.restore()
    _applied.clear()
    _awaited.clear()
    _watched.clear()
