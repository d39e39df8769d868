"""What a blocked event loop is doing, as the watchdog's thread sees it."""

import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from otel_llm_inference.launch import stack_sampler
from otel_llm_inference.log_backlog import is_full

_STDOUT, _STDERR = 1, 2
_IDLE = re.compile(r"(^|/)(selectors|asyncio/runners|uvloop/__init__)\.py$")
_WRITING = re.compile(r"(^|/)logging/|write|flush")
_WRITING_IN_KERNEL = re.compile(r"pipe_w|sock_alloc_send|tty_write")


def frames_of(thread: threading.Thread) -> Sequence[tuple[str, int, str]]:
    """A loop that was only kept from running is found waiting for events, and that line is not to blame."""
    frames = stack_sampler.frames_of(thread)
    return () if not frames or _IDLE.search(frames[-1][0]) else frames


def waits_for_log(thread: threading.Thread, frames: Sequence[tuple[str, int, str]]) -> bool:
    if not (is_full(_STDOUT) or is_full(_STDERR)):
        return False
    if any(_WRITING.search(file) or _WRITING.search(function) for file, _, function in frames[-1:]):
        return True
    with suppress(OSError):  # `print` has no frame of its own
        return bool(_WRITING_IN_KERNEL.search(Path(f"/proc/self/task/{thread.native_id}/wchan").read_text()))
    return False
