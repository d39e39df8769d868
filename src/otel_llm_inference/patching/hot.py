"""Hooks on methods that are called for every step or request.

They run on caches that the engine's own work has emptied, so each object built and each function called counts.
An ordinary function takes the method's place, with no proxy, no `Call` and no generator.
"""

import functools
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from otel_llm_inference import native
from otel_llm_inference.patching.guard import Guard
from otel_llm_inference.patching.hook import Around, Call
from otel_llm_inference.patching.wrapper import Slot, is_found_by_name, is_function

_T = TypeVar("_T")
_BY_KEYWORD: Any = object()

if native.extension is not None:
    native.extension.bind_guard(Guard)


@dataclass(frozen=True)
class Hot:
    """A reader in two parts, which sees a method's instance and first argument.

    With no first half, the state is the time at which the call began.
    """

    before: Callable[[Any, Any], Any] | None  # (instance, first) -> a state for `after`, or None to skip it
    after: Callable[[Any, Any, Any, Any, BaseException | None], None] | None = None  # (state, ..., result, error)
    takes_pair: bool = False  # `first` is then a tuple of the first two arguments
    is_unbound: bool = False  # the target is a module's function, whose first argument stands for the instance

    def __call__(self, call: Call) -> Around:
        """As an ordinary reader, for a target that is not a plain function."""
        given = (*call.args, *call.kwargs.values())
        instance, given = (given[0], given[1:]) if self.is_unbound else (call.instance, given)
        first = given[:2] if self.takes_pair else next(iter(given), None)
        state = time.monotonic_ns() if self.before is None else self.before(instance, first)
        if state is not None and self.after is not None:
            yield
            self.after(state, instance, first, call.result, call.error)


class HotMethod(Slot):
    """A method that has been replaced by a cheap wrapper, which calls a `Hot` reader."""

    @staticmethod
    def suits(owner: Any, name: str, original: Any, reader: Hot) -> bool:
        """dill and cloudpickle send a class of the program's own by value, and would take our closure with it."""
        if not (isinstance(owner, ModuleType if reader.is_unbound else type) and is_function(original)):
            return False
        is_imported = reader.is_unbound or (owner.__module__ != "__main__" and is_found_by_name(owner))
        return is_imported or (native.has(reader.before or reader.after) and _is_named_for(owner, name, original))

    def __init__(
        self, owner: type | ModuleType, name: str, original: Any, reader: Hot, guard: Guard, only: list[type] | None
    ) -> None:
        before, after, takes_pair = reader.before, reader.after, reader.takes_pair

        @functools.wraps(original)
        def method(instance: Any = _BY_KEYWORD, /, *args: Any, **kwargs: Any) -> Any:
            if instance is _BY_KEYWORD:
                return original(**kwargs)
            state = result = error = None
            # The class check keeps a call from being seen twice when a base class is hooked as well.
            if not guard.stopped and (only is None or type(instance) in only):
                first = args[0] if args else next(iter(kwargs.values())) if kwargs else None
                if takes_pair:
                    first = (*args, *kwargs.values())[:2]
                try:
                    state = time.monotonic_ns() if before is None else before(instance, first)
                    if state is None or after is None:
                        guard.failures_in_a_row = 0
                except Exception as failure:
                    guard.failed(failure)
            try:
                # Without a star, the interpreter makes the call in place and does not re-enter itself.
                if kwargs or len(args) > 1:
                    result = original(instance, *args, **kwargs)
                else:
                    result = original(instance, args[0]) if args else original(instance)
                return result
            except BaseException as raised:
                error = raised
                raise
            finally:
                if state is not None and after is not None:
                    try:
                        after(state, instance, first, result, error)
                        guard.failures_in_a_row = 0
                    except Exception as failure:
                        guard.failed(failure)
                error = None  # else a cycle through the traceback would keep the engine's tensors alive

        def stop_reading() -> None:
            nonlocal guard
            guard = Guard(guard.name)  # the shared one is used again by a later `instrument()`
            guard.stopped = True

        # Pickle looks a function up by these, and the original may be inherited.
        method.__module__, method.__qualname__ = _full_name(owner, name)
        if native.has(before or after):  # then no Python need run at all
            looks_like = original if _is_named_for(owner, name, original) else method
            proxy = native.extension.Method(looks_like, original, before, after, guard, only, takes_pair)
            super().__init__(owner, name, proxy, proxy.stop_reading)
        else:
            super().__init__(owner, name, method, stop_reading)


def _full_name(owner: type | ModuleType, name: str) -> tuple[str, str]:
    return (owner.__module__, f"{owner.__qualname__}.{name}") if isinstance(owner, type) else (owner.__name__, name)


def _is_named_for(owner: type | ModuleType, name: str, function: Any) -> bool:
    return (function.__module__, function.__qualname__) == _full_name(owner, name)


class ById(dict[int, _T]):
    """What we keep about each of an engine's objects, found by its `id`. A weak dictionary's lookup runs Python."""

    def attach(self, holder: object, value: _T) -> _T:
        """The value goes when the holder does, so it must not refer to the holder."""
        weakref.finalize(holder, self.pop, id(holder), None).atexit = False
        self[id(holder)] = value
        return value
