"""Where an engine's loops are at this moment. It is asked for only while a slowdown lasts."""

import gc
import sys
import threading
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, chain, compress, repeat, takewhile
from operator import call, methodcaller
from types import CodeType, FrameType
from typing import Any
from weakref import WeakSet

from otel_llm_inference.journal.events import StackSampled
from otel_llm_inference.patching.call_stack import short_path

MAX_FRAMES = 6
_OUR_FRAMES = 6  # so many more are read, since our own are left out
loop_threads: WeakSet[threading.Thread] = WeakSet()
_shorten = lru_cache(maxsize=1024)(short_path)  # it holds the GIL of a loop that is slow already


def working_threads() -> list[threading.Thread]:
    """A worker's process has no scheduler, and works on its main thread."""
    return list(loop_threads) or [threading.main_thread()]


def sample() -> Iterator[StackSampled]:
    for thread in working_threads():
        if frames := frames_of(thread):
            yield StackSampled(thread.native_id or 0, frames)


def frames_of(thread: threading.Thread, most: int = MAX_FRAMES) -> list[tuple[str, int, str]]:
    """Each one's file, line and function, the innermost last."""
    frames = [
        (_shorten(code.co_filename), line or 0, code.co_qualname[-80:])
        for code, line in _innermost_lines(thread, most + _OUR_FRAMES)
        if "/otel_llm_inference/" not in code.co_filename
    ]
    return frames[:most][::-1]


def _innermost_lines(thread: threading.Thread, most: int) -> list[tuple[CodeType, int | None]]:
    top = map(methodcaller("get", thread.ident), map(call, [sys._current_frames]))
    frames: Iterator[Any] = takewhile(bool, accumulate(chain(top, repeat("f_back", most - 1)), getattr))
    found = [*frames] if sys.version_info >= (3, 12) else _without_collection(frames)
    return [(frame.f_code, frame.f_lineno) for frame in found]


def _without_collection(frames: Iterator[FrameType]) -> list[FrameType]:
    """Garbage collection is off meanwhile, with no bytecode between turning it off and putting it back.

    In Python 3.11, making a frame object can start a collection, whose finalizers let the other thread run and return
    from that frame. We would read freed memory, or deadlock in `_current_frames`. Lazy iterators over builtins give no
    other thread a turn, so the engine does not see collection off unless it has an audit hook in Python.
    """
    was_enabled: list[bool] = []
    note_state = map(was_enabled.append, map(call, [gc.isenabled]))
    turn_off: Iterator[Any] = filter(None, chain(note_state, map(call, [gc.disable])))
    put_back: Iterator[Any] = filter(None, map(call, compress([gc.enable], was_enabled)))
    try:
        return [*chain(turn_off, frames, put_back)]
    finally:
        list(put_back)  # if an error cut it short
