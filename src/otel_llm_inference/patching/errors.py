"""What may be said of an exception, whose message can quote a credential, a prompt or a token id."""

import re
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType

from otel_llm_inference import device_faults
from otel_llm_inference.patching import call_stack
from otel_llm_inference.redaction import redacted

MAX_MESSAGE_CHARACTERS = 600
_MAX_SEARCHED_CHARACTERS = 8192
_MAX_SEARCHED_FRAMES = 4  # A library often words an error a call or two above the function that raises it.
_MIN_PHRASE_CHARACTERS = 8  # A shorter constant could be in a prompt by chance.
_ALLOCATION = re.compile(r"Tried to allocate [\d.]{1,12} (?:bytes|[KMG]iB)")


def whole_message(error: BaseException) -> str:
    """The message without credentials. It is for an error that cannot have met a request, and for the input dump."""
    return _safe(_text_of(error))


def while_serving(error: BaseException) -> tuple[str, str, str]:
    """The type, the device fault and the message of an error that may quote a request."""
    kind, message = type(error).__name__, message_without_values(error)
    # torch words this one in C++, so none of it is in the code that we can read.
    if kind == "OutOfMemoryError" and (size := _ALLOCATION.search(_text_of(error))) and size[0] not in message:
        message = f"{size[0]}. {message}"
    return kind, device_faults.behind(error), message


def at_end(error: BaseException | None) -> tuple[str | None, str, str]:
    """The same of whatever an engine or a process ends with, which may be no error."""
    return (None, "", "") if error is None else while_serving(error)


def message_without_values(error: BaseException) -> str:
    """The parts of the message's first line that are written in the code that raised it, and where that was.

    No pattern can tell a prompt from prose, so all that was filled in at run time is left out.
    """
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)][-_MAX_SEARCHED_FRAMES:]
    # Generated code, whose file is named like `<string>`, may have been built from a request's values.
    codes = [code for code, _ in frames if not code.co_filename.startswith("<")]
    if isinstance(error, AttributeError) and any(error.name in code.co_names for code in codes):
        message = f"{type(error.obj).__name__} has no attribute {error.name}"
    else:
        message = _written_parts(_text_of(error).partition("\n")[0], codes)
    message = _safe(message)
    if not frames:
        return message
    code, line = frames[-1]
    return f"{message} (raised at {call_stack.short_path(code.co_filename)}:{line})".lstrip()


def _safe(message: str) -> str:
    """This runs while a hook's failure is being contained, so it must not raise."""
    try:
        return redacted(message)[:MAX_MESSAGE_CHARACTERS]
    except Exception:  # Another thread has changed the environment.
        return ""


def _text_of(error: BaseException) -> str:
    try:
        return str(error).strip()[:_MAX_SEARCHED_CHARACTERS]
    except Exception:
        return ""


def _written_parts(message: str, codes: Sequence[CodeType]) -> str:
    constants = {line for code in codes for line in _lines_of_constants(code)}
    if message in constants or message in map(repr, constants):  # A KeyError quotes its key.
        return message
    phrases = [each for each in constants if len(each) >= _MIN_PHRASE_CHARACTERS and " " in each and each in message]
    parts, reached = [], 0
    for phrase in sorted(phrases, key=lambda each: (message.index(each), -len(each))):
        if (start := message.find(phrase, reached)) >= 0:
            parts += ["..." if start > reached else "", phrase]
            reached = start + len(phrase)
    return "".join([*parts, "..." if parts and reached < len(message) else ""])


def _lines_of_constants(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if type(constant) is str:
            yield from constant.splitlines()
