"""What is recorded of an error that ends a part of start-up, so that the first of all processes' can be found."""

import argparse
import re
import traceback
from collections.abc import Callable, Iterator

from otel_llm_inference.journal.events import StartupFailed
from otel_llm_inference.patching import call_stack

MAX_FRAMES = 8
_MAX_CHAIN = 16
# How engines and their collectives say that some other process has failed.
_SECOND_HAND = re.compile(
    r"(See|for the) (stack trace for )?root cause|scheduler (is dead|died)|Initialization failed\. Please see"
    r"|[Gg]loo.*Connection (closed|reset) by peer|remote process exited",
    re.DOTALL,
)
# pydantic adds a cut-off copy of its input and a link to each line that says what is wrong.
_VALIDATION_NOISE = re.compile(r" \[type=\w+, input_value=.*|\n\s*For further information visit \S*")

Describe = Callable[[BaseException], tuple[str, str]]
_last: tuple[int, tuple[str, str]] | None = None  # The error itself would keep the engine's tensors alive.


def chain(error: BaseException | None, is_explicit: bool = False) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    for _ in range(_MAX_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or (None if is_explicit else error.__context__)


def as_event(
    trace_id: int, error: BaseException, describe: Describe, role: str | None, rank: int | None
) -> StartupFailed | None:
    """None for a request to stop, and for an error that only passes on the one that was recorded last."""
    global _last
    if not isinstance(error, Exception) and not (isinstance(error, SystemExit) and error.code):
        return None
    if _last and any(id(each) == _last[0] and describe(each) == _last[1] for each in chain(error)):
        return None
    kind, message = described = describe(error)
    _last = id(error), described
    # An error's context can be any that the program was handling, such as a request's, so only causes are quoted.
    *_, first = chain(error, is_explicit=True)
    caused_by = "" if first is error else ": ".join(filter(None, describe(first)))
    is_second_hand = bool(_SECOND_HAND.search(message)) or _is_closed_pipe(error)
    said = kind, _VALIDATION_NOISE.sub("", message)
    return StartupFailed(trace_id, said, is_second_hand, caused_by, _frames(error), role, rank)


def forget() -> None:
    global _last
    _last = None


def _is_closed_pipe(error: BaseException) -> bool:
    return isinstance(error, EOFError) and any("multiprocessing/" in file for file, *_ in _frames(error)[-1:])


def _frames(error: BaseException) -> list[call_stack.Frame]:
    frames = [
        call_stack.Frame(call_stack.short_path(code.co_filename), line or 0, code.co_qualname[-80:])
        for code, line in ((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
        if "/otel_llm_inference/" not in code.co_filename and not code.co_filename.startswith("<frozen")
    ]
    return frames[-MAX_FRAMES:]


def of_parser(error: BaseException | None) -> argparse.ArgumentError | None:
    """Why argparse has exited, which it prints and does not raise. A misspelt flag's value may be a secret."""
    for frame, _ in traceback.walk_tb(error.__traceback__) if isinstance(error, SystemExit) else ():
        if frame.f_code is argparse.ArgumentParser.error.__code__:
            problem, colon, rest = str(frame.f_locals["message"]).partition(": ")
            if problem == "unrecognized arguments":
                rest = " ".join(word for word in rest.split() if word.startswith("--")) or "..."
            return argparse.ArgumentError(None, problem + colon + re.sub(r"(--[\w.-]+)=\S*", r"\1", rest))
    return None
