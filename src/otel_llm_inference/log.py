"""The package's logger, which is visible even in a program that never sets up logging."""

import logging
import sys
from os import PathLike

logger = logging.getLogger("otel_llm_inference")
# By default dictConfig disables every logger that it does not name, and the launcher has made ours before then.
# A level still silences it.
_never = property(lambda _: False, lambda _, __: None)
logger.__class__ = type(type(logger).__name__, (type(logger),), {"disabled": _never})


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
