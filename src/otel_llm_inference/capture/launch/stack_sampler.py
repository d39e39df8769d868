"""Where an engine's loops are at this moment. It is asked for only while a slowdown lasts."""

import sys
import threading
from collections.abc import Iterator
from functools import lru_cache
from traceback import walk_stack
from weakref import WeakSet

from otel_llm_inference import library_paths
from otel_llm_inference.journal.events import StackSampled

MOST_FRAMES = 6
loop_threads: WeakSet[threading.Thread] = WeakSet()
_shorten = lru_cache(maxsize=1024)(library_paths.shorten)  # it holds the GIL of a loop that is slow already


def sample() -> Iterator[StackSampled]:
    """A worker's process has no scheduler, and works on its main thread."""
    tops = sys._current_frames()
    for thread in list(loop_threads) or [threading.main_thread()]:
        frames: list[tuple[str, int, str]] = []
        for frame, line in walk_stack(top) if (top := tops.get(thread.ident or 0)) else ():
            if "/otel_llm_inference/" not in (code := frame.f_code).co_filename:
                frames.append((_shorten(code.co_filename)[-160:], line or 0, code.co_qualname[-80:]))
            if len(frames) == MOST_FRAMES:
                break
        if frames:
            yield StackSampled(thread.native_id or 0, frames[::-1])
