"""Containment: our errors stop at a guard, which keeps a status for each named piece of our work."""

import logging
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from otel_llm_inference.log import logger, printable
from otel_llm_inference.patching import errors

FAILURES_BEFORE_STOPPING = 3

_P = ParamSpec("_P")
_R = TypeVar("_R")

_guards: dict[str, "Guard"] = {}
_listener: Callable[[str, str], None] | None = None


class Guard:
    """States: `active`; `missing` (no target); `failed` (at least once); `stopped` (it kept failing)."""

    __slots__ = ("failures_in_a_row", "name", "state", "stopped")

    def __init__(self, name: str) -> None:
        self.name = name
        self.state: str | None = None
        self.stopped = False
        self.failures_in_a_row = 0

    def run(self, work: Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        """Contain work that is not a hook of its own, so that it can fail without the hook that calls it."""
        if self.stopped:
            return None
        if self.state is None:
            self.applied()
        try:
            result = work(*args, **kwargs)
        except Exception as error:
            self.failed(error)
            return None
        self.failures_in_a_row = 0
        return result

    def applied(self) -> None:
        if self.state is None:
            self._become("active")

    def missing(self, cause: str) -> None:
        if self.state != "missing":
            logger.warning("hook %s is off: %s. The engine is not affected.", self.name, printable(cause))
            self._become("missing")

    def failed(self, error: Exception) -> None:
        self.failures_in_a_row += 1
        self.stopped = self.failures_in_a_row >= FAILURES_BEFORE_STOPPING
        if self.state not in ("failed", "stopped"):
            logger.warning(
                "hook %s failed, and stops if it keeps failing: %s. The engine is not affected.",
                self.name,
                describe(error),
            )
            if logger.isEnabledFor(logging.DEBUG):
                lines = "".join([*traceback.format_tb(error.__traceback__), describe(error)]).split("\n")
                logger.debug("traceback of hook %s\n%s", self.name, "\n".join(map(printable, lines)))
        self._become("stopped" if self.stopped else "failed")

    def _become(self, state: str) -> None:
        if state != self.state:
            self.state = state
            if _listener is not None:
                _listener(self.name, state)


def describe(error: BaseException) -> str:
    """For a log line. A hook reads requests, so its error may quote a prompt or a token id."""
    return printable(f"{type(error).__name__}: {errors.message_without_values(error)}")


def guard(name: str) -> Guard:
    if name not in _guards:
        _guards[name] = Guard(name)
    return _guards[name]


def states() -> dict[str, str]:
    return {name: each.state for name, each in list(_guards.items()) if each.state is not None}


def listen(listener: Callable[[str, str], None] | None) -> None:
    global _listener
    _listener = listener


def reset() -> None:
    for each in _guards.values():
        each.state, each.stopped, each.failures_in_a_row = None, False, 0
