"""What may be said of an exception, whose message can quote a credential, a prompt or a token id."""

import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType

from otel_llm_inference import device_faults
from otel_llm_inference.patching import call_stack
from otel_llm_inference.redaction import redacted

MAX_MESSAGE_CHARACTERS = 600
_MAX_SEARCHED_CHARACTERS = 8192
_MAX_SEARCHED_FRAMES = 4  # A library often words an error a call or two above the function that raises it.
_MIN_PHRASE_CHARACTERS = 8  # A shorter constant could be in a prompt by chance.
_MAIN_MODULES = "__main__", "__mp_main__"
_INDUCTORS_MODULES = "torch._inductor.runtime.compile_tasks."  # Their generated code has real files.
_DYNAMO_NAMES = "__compiled_fn", "__resume_at"  # in rewritten code that was loaded from a cache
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
    frames = [*traceback.walk_tb(error.__traceback__)][-_MAX_SEARCHED_FRAMES:]
    # A script that only made the call may well have its prompts written in it.
    searched = [frame for frame, _ in frames if frame is frames[-1][0] or _is_in_package(frame)]
    codes = [code for frame in searched if (code := _as_written(frame))]
    if isinstance(error, AttributeError) and any(error.name in code.co_names for code in codes):
        message = f"{type(error.obj).__name__} has no attribute {error.name}"
    else:
        message = _written_parts(_text_of(error).partition("\n")[0], codes)
    message = _safe(message)
    if not frames:
        return message
    frame, line = frames[-1]
    return f"{message} (raised at {call_stack.short_path(frame.f_code.co_filename)}:{line})".lstrip()


def _is_in_package(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__package__")) and frame.f_globals.get("__name__") not in _MAIN_MODULES


def _as_written(frame: FrameType) -> CodeType | None:
    """A frame's code as its author wrote it. None for generated code, which may be built from a request's values."""
    code, module = frame.f_code, str(frame.f_globals.get("__name__", ""))
    if code.co_filename.startswith("<") or not module or module.startswith(_INDUCTORS_MODULES):
        return None
    if (dynamo := sys.modules.get("torch._dynamo.utils")) is None:
        return code
    # Dynamo's rewritten bytecode keeps the file's name, and has the values that it traced with as constants.
    try:
        original: CodeType = dynamo.orig_code_map.get(code, code)
    except Exception:
        return None
    return None if any(name.startswith(_DYNAMO_NAMES) for name in original.co_names) else original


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
    # A KeyError quotes its key. If that is a number it may be a token id, which equals a constant only by chance.
    if any(map(str.isalpha, message)) and (message in constants or message in map(repr, constants)):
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
