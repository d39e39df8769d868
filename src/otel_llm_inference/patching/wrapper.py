"""What takes a hooked function's place. It pickles and copies as the function that it stands for does.

Programs keep bound methods in objects that they later copy, or hand them to another process.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import wrapt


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


class Wrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __bound_function_wrapper__ = _BoundWrapper


class PlainMethod:
    """Puts an ordinary function on a class. wrapt builds a proxy for each call, which doubles a hook's cost."""

    def __init__(self, owner: type, name: str, original: Any, watch: Callable[..., Any]) -> None:
        bind = original.__get__

        @functools.wraps(original)
        def method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._watch(bind(instance), instance, args, kwargs)

        # Pickle looks a function up by these, and the original may be inherited.
        method.__module__, method.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
        self._owner, self._name, self._method, self._watch = owner, name, method, watch
        self._replaced = vars(owner).get(name)
        setattr(owner, name, method)

    def remove(self) -> None:
        self._watch = lambda wrapped, instance, args, kwargs: wrapped(*args, **kwargs)
        if vars(self._owner).get(self._name) is not self._method:
            return  # someone has wrapped it since
        if self._replaced is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._replaced)
