"""The package's logger, which is visible even in a program that never sets up logging."""

import atexit
import logging
import os
import sys
from collections.abc import Iterator
from functools import partial
from os import PathLike

from otel_llm_inference.log_backlog import Backlog

logger = logging.getLogger("otel_llm_inference")


def _streams() -> Iterator[object]:
    """Those that a record would be written to."""
    handlers = [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]
    if handlers == [_handler]:
        yield sys.stderr
    yield from (each.stream for each in handlers if isinstance(each, logging.StreamHandler))


# The reporter shares the engine's stderr, and must go on reporting when a full pipe there has frozen the engine.
backlog = Backlog(partial(type(logger).callHandlers, logger), _streams)
os.register_at_fork(after_in_child=backlog.clear)
atexit.register(backlog.flush)
# By default dictConfig disables every logger that it does not name, and the launcher has made ours before then.
# A level still silences it.
_never = property(lambda _: False, lambda _, __: None)
logger.__class__ = type(type(logger).__name__, (type(logger),), {"disabled": _never, "callHandlers": backlog.submit})


def printable(text: str) -> str:
    """Escape what a terminal would obey: request ids and model names come from outsiders."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _escape_arguments(record: logging.LogRecord) -> bool:
    """Errors and paths can quote outsiders too. A traceback keeps its lines."""
    if record.levelno > logging.DEBUG and isinstance(record.args, tuple):
        record.args = tuple(
            printable(str(each)) if isinstance(each, OSError | PathLike) else each for each in record.args
        )
    return True


class _StderrUnlessConfigured(logging.Handler):
    """A handler that writes to stderr unless the program has handlers of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        program_listens = len(logger.handlers) > 1 or (logger.propagate and logging.root.handlers)
        if program_listens:
            return
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


_handler = _StderrUnlessConfigured()
_handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [otel-llm-inference] %(message)s", "%m-%d %H:%M:%S"))
logger.addHandler(_handler)
logger.addFilter(_escape_arguments)


def set_level(name: str) -> None:
    """Apply the setting, unless the program has chosen a level for this logger itself."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.CRITICAL + 1 if name == "off" else name.upper())
