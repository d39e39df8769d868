"""What uvicorn really sent, whatever middleware made of a reply. It tells its logs once, and not for each chunk."""

import logging
from collections.abc import Callable
from typing import Any

from otel_llm_inference.patching.guard import guard

_guard = guard("server.sent")


class Listener:
    """Each callback runs in its request's task. A client that has gone gets no status."""

    def __init__(self, on_status: Callable[[int], None], on_error: Callable[[object], None]) -> None:
        self._on_status, self._on_error = on_status, on_error

    def follow(self, send: object) -> Any:
        """Returns uvicorn's record of the request, or None behind another server."""
        cycle: Any = getattr(send, "__self__", None)
        if _guard.stopped or not hasattr(cycle, "access_logger"):
            return None
        for logger in cycle.logger, cycle.access_logger:
            if self not in logger.filters:
                logger.filters.insert(0, self)  # another filter may drop the record
        if not (cycle.access_log and cycle.access_logger.isEnabledFor(logging.INFO)):
            cycle.access_logger, cycle.access_log = self, True
        return cycle

    def info(self, *line: Any, **_: object) -> None:
        """In place of an access log that is off."""
        _guard.run(self._on_status, line[-1])

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:  # the application has raised, or left its reply unfinished
            _guard.run(self._on_error, record.exc_info)
        elif record.name == "uvicorn.access" and isinstance(record.args, tuple) and record.args:
            self.info(*record.args)
        return True
