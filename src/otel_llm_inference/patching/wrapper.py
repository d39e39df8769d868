"""What takes a hooked function's place. It binds, compares, copies and pickles as what it stands for does.

Programs keep bound methods in objects that they later copy, and hand whole classes to other processes. Those may not
have this package, so no pickle names it.
"""

import builtins
import copy
import functools
import inspect
import operator
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import wrapt

from otel_llm_inference import native


class Slot:
    """An attribute of someone else's module, class or object, while something of ours is in it."""

    def __init__(self, holder: Any, name: str, ours: Any, stop_reading: Callable[[], None]) -> None:
        self._holder, self._name, self._ours, self._stop_reading = holder, name, ours, stop_reading
        self._replaced = getattr(holder, "__dict__", {}).get(name)
        setattr(holder, name, ours)

    def restore(self) -> None:
        self._stop_reading()
        if vars(self._holder).get(self._name) is not self._ours:
            return  # someone has wrapped it since, and ours stays as a pass-through
        if self._replaced is None:
            delattr(self._holder, self._name)
        else:
            setattr(self._holder, self._name, self._replaced)


def is_found_by_name(value: Any) -> bool:
    """Whether pickle could refer to this function or class."""
    with suppress(AttributeError):
        return operator.attrgetter(value.__qualname__)(sys.modules.get(value.__module__)) is value
    return False


class _FunctionWrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """For a plain function. It binds to an ordinary method, so its watcher finds the instance among the arguments."""

    _self_home: tuple[Any, str]  # the module or class that holds it, and its name there

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if is_found_by_name(self):
            return self.__qualname__
        holder, name = self._self_home
        if isinstance(holder, type):
            return getattr, (holder, name)
        return pkgutil.resolve_name, (f"{holder.__name__}:{name}",)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self


class _BoundWrapper(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    def __reduce_ex__(self, protocol: Any) -> Any:
        holder = self._self_owner if self._self_instance is None else self._self_instance
        return getattr, (holder, self.__name__)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self._self_instance is None:
            return self
        instance = copy.deepcopy(self._self_instance, memo)
        return self._self_parent.__get__(instance, type(instance))


class _OtherWrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """For one object's method, or for a descriptor with its own way of binding. A copy of it has no hook."""

    __bound_function_wrapper__ = _BoundWrapper

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((self.__wrapped__,), 0)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


def is_function(value: object) -> bool:
    """Not `isfunction`, which takes someone else's wrapt wrapper for one. That must be bound to learn its instance."""
    return type(value) in (FunctionType, _FunctionWrapper) or native.has(type(value))


def plain_function(holder: object, original: Any) -> Any:
    """The function of a module or class that `wrap` would stand for, if it is a plain one."""
    function = original.__func__ if type(original) in (classmethod, staticmethod) else original
    return function if isinstance(holder, type | ModuleType) and is_function(function) else None


def _call_original(*args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)  # type: ignore[name-defined]  # noqa: F821


def _without_closure(function: Any) -> Any:
    """A function that calls this one, and finds it among its globals.

    Dynamo traces the function that a proxy stands for, but its guard on a closure refuses anything but a real function.
    """
    if not function.__closure__:
        return function
    # Dynamo decides by a function's file whether to trace it, and skips ours.
    theirs = function.__code__
    code = _call_original.__code__.replace(
        co_name=theirs.co_name, co_filename=theirs.co_filename, co_firstlineno=theirs.co_firstlineno
    )
    caller: Any = FunctionType(code, {"original": function, "__builtins__": vars(builtins)})
    functools.update_wrapper(caller, function)
    # Dynamo would read `__wrapped__` from this function's dictionary, and then guard the proxy's, which differs.
    del caller.__wrapped__
    caller.__signature__ = inspect.signature(function)
    return caller


def wrap(holder: Any, name: str, original: Any, watch: Callable[..., Any], is_traced: bool) -> Slot:
    is_reading: Any = [True]  # wrapt tests it at each call
    if (function := plain_function(holder, original)) is None:
        return Slot(holder, name, _OtherWrapper(original, watch, is_reading), is_reading.clear)
    wrapper = _FunctionWrapper(_without_closure(function) if is_traced else function, watch, is_reading)
    wrapper._self_home = holder, name
    return Slot(holder, name, wrapper if function is original else type(original)(wrapper), is_reading.clear)


def _introduce_to_dill(dill: Any) -> None:
    """It knows a function by its exact type. cloudpickle asks `isinstance`, which our proxies satisfy."""
    with suppress(AttributeError):  # another module of that name
        for proxy in _FunctionWrapper, *([native.extension.Method] if native.extension is not None else []):
            dill.register(proxy)(dill.Pickler.dispatch[FunctionType])


wrapt.register_post_import_hook(_introduce_to_dill, "dill")
