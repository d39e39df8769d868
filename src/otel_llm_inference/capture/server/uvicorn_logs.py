"""What uvicorn really sent, whatever middleware made of a reply. It tells its logs once, and not for each chunk."""

import logging
from collections.abc import Callable
from typing import Any

from otel_llm_inference.capture.patching.guard import guard

_guard = guard("server.sent")


class _AccessLog:
    """In place of the logger of one request. Its line is logged only if it would have been, and as uvicorn's own."""

    def __init__(self, cycle: Any, on_status: Callable[[int], None]) -> None:
        self._logger, self._is_on, self._on_status = cycle.access_logger, cycle.access_log, on_status

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_logger"), name)

    def info(self, *line: Any, **options: Any) -> None:
        if self._is_on:
            self._logger.info(*line, **{"stacklevel": 2, **options})
        _guard.run(self._on_status, line[-1])


def follow(send: object, on_status: Callable[[int], None]) -> Any:
    """Returns uvicorn's record of the request, or None behind another server. A client that has gone gets no status."""
    cycle: Any = getattr(send, "__self__", None)
    if _guard.stopped or not hasattr(cycle, "access_logger"):
        return None
    cycle.access_logger, cycle.access_log = _AccessLog(cycle, on_status), True
    return cycle


class Errors(logging.Filter):
    """uvicorn logs one, in the request's task, when the application has raised or left its reply unfinished."""

    def __init__(self, on_error: Callable[[object], None]) -> None:
        super().__init__()
        self._on_error = on_error

    def listen(self) -> None:
        logging.getLogger("uvicorn.error").addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            _guard.run(self._on_error, record.exc_info)
        return True
