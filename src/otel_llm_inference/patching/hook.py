"""A hook: a reader that watches calls of one function."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from otel_llm_inference.patching.guard import Guard

_NO_POSITION = 1 << 30


class Call(Struct, eq=False):
    """One call, as a reader sees it. `result` or `error` is set by the time the reader resumes."""

    instance: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    _parameters: Mapping[str, int]
    result: Any = None
    error: BaseException | None = None

    def __getitem__(self, name: str) -> Any:
        return self.kwargs[name] if name in self.kwargs else self.args[self._parameters[name]]

    def get(self, name: str, default: Any = None) -> Any:
        if name in self.kwargs:
            return self.kwargs[name]
        at = self._parameters.get(name, _NO_POSITION)
        return self.args[at] if at < len(self.args) else default

    @property
    def first(self) -> Any:
        """The first argument, for a method whose parameter each subclass names as it likes."""
        return self.args[0] if self.args else next(iter(self.kwargs.values()))


# A plain reader runs before the call. A generator runs up to its one `yield` before it, and on afterwards.
Reader = Callable[[Call], Iterator[None] | None]
Around = Iterator[None]


@dataclass(frozen=True)
class Hook:
    """A reader, with the function whose calls it watches."""

    name: str
    target: str  # "module:Class.method", or just a method's name where the class is only known at run time
    reader: Reader
    needs: tuple[str, ...] = ()  # parameters that the reader asks for by name
    optional: bool = False  # only some versions or devices have the target
    awaited: bool = False  # the target is a coroutine function, and the reader goes round its whole run
    traced: bool = False  # a function that the program compiles may call the target


def positions(function: Any, is_method: bool) -> dict[str, int]:
    """Where each parameter is found in a call's arguments. Keyword-only ones point past any call's end."""
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    return {
        parameter.name: index if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else _NO_POSITION
        for index, parameter in enumerate(parameters)
    }


def _as_seen(
    instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any], parameters: Mapping[str, int], receiver: str | None
) -> Call:
    if receiver is None:
        return Call(instance, args, kwargs, parameters)
    if args:
        return Call(args[0], args[1:], kwargs, parameters)
    others = dict(kwargs)
    return Call(others.pop(receiver, None), args, others, parameters)


def watcher(
    reader: Reader, guard: Guard, parameters: Mapping[str, int], only: list[type] | None, receiver: str | None = None
) -> Callable[..., Any]:
    """Build the wrapt wrapper. It calls the engine's function once and passes its outcome on untouched.

    `receiver` names the parameter for the instance, if the wrapped function is a method that is not yet bound.
    """

    def watch(wrapped: Callable[..., Any], instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if receiver is not None and args:  # the usual case, spared a call
            call = Call(args[0], args[1:], kwargs, parameters)
        else:
            call = _as_seen(instance, args, kwargs, parameters, receiver)
        # The class check keeps a call from being seen twice when a base class is hooked as well.
        if guard.stopped or (only is not None and type(call.instance) not in only):
            return wrapped(*args, **kwargs)
        try:
            rest = reader(call)
            if rest is None or next(rest, call) is call:
                guard.failures_in_a_row = 0
                rest = None
        except Exception as error:
            guard.failed(error)
            rest = None
        if rest is None:
            return wrapped(*args, **kwargs)
        try:
            call.result = wrapped(*args, **kwargs)
            return call.result
        except BaseException as error:
            call.error = error
            raise
        finally:
            try:
                next(rest, None)
                guard.failures_in_a_row = 0
            except Exception as error:
                guard.failed(error)
            call.error = None  # else a cycle through the traceback would keep the engine's tensors alive

    return watch


def awaiting_watcher(
    reader: Reader, guard: Guard, parameters: Mapping[str, int], receiver: str | None
) -> Callable[..., Any]:
    """Like `watcher`, but `result` and `error` are those of the awaited call."""

    async def watch(wrapped: Callable[..., Any], instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, rest = _as_seen(instance, args, kwargs, parameters, receiver), None
        try:
            if not guard.stopped and ((rest := reader(call)) is None or next(rest, call) is call):
                guard.failures_in_a_row = 0
                rest = None
        except Exception as error:
            guard.failed(error)
            rest = None
        try:
            call.result = await wrapped(*args, **kwargs)
            return call.result
        except BaseException as error:
            call.error = error
            raise
        finally:
            try:
                if rest is not None:
                    next(rest, None)
                    guard.failures_in_a_row = 0
            except Exception as error:
                guard.failed(error)
            call.error = None

    return watch
