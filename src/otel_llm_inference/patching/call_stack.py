"""The caller's stack, without the frames of the machinery between the caller and us."""

import os
import sys
from types import FrameType
from typing import NamedTuple

from otel_llm_inference import text

MAX_FRAMES = 20
_MACHINERY = frozenset(
    {"torch", "triton", "cutlass", "tilelang", "flydsl", "wrapt", "contextlib", "otel_llm_inference"}
)


class Frame(NamedTuple):
    """One line of a stack."""

    file: str
    line: int
    function: str


def short_path(file: str) -> str:
    return text.shorten_paths(file)[-160:]


def is_standard(file: str) -> bool:
    """Whether a shortened path is in the standard library."""
    return file.startswith("<frozen") or file.partition("/")[0].removesuffix(".py") in sys.stdlib_module_names


def capture(outside: frozenset[str] = frozenset()) -> list[Frame]:
    """The innermost frames, innermost last. Those of the packages in `outside` are left out too."""
    frames: list[Frame] = []
    skipped = _MACHINERY | outside
    frame: FrameType | None = sys._getframe()
    while frame is not None and len(frames) < MAX_FRAMES:
        # The function that stands in for a traced hook's target has the target's file, and no module.
        is_ours = frame.f_code.co_qualname == "_call_original"
        if not is_ours and str(frame.f_globals.get("__name__")).partition(".")[0] not in skipped:
            frames.append(Frame(short_path(frame.f_code.co_filename), frame.f_lineno, frame.f_code.co_qualname[-80:]))
        frame = frame.f_back
    return frames[::-1]


def as_traceback(frames: list[Frame]) -> str:
    return "\n".join(f'File "{file}", line {line}, in {function}' for file, line, function in frames)


def as_chain(frames: list[Frame]) -> str:
    return " > ".join(f"{function} ({os.path.basename(file)}:{line})" for file, line, function in frames[-3:])
