"""What a launch and `otel-llm-inference run` know of each other, through a folder that `run` makes.

A launch's journals can end up anywhere, and its reporter is detached, so it leaves a link to its folder there.
"""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from otel_llm_inference.blackbox import location

VARIABLE = "_OTEL_LLM_INFERENCE_RUN"  # empty if `run` could make no folder
RECORDING_VARIABLE = "_OTEL_LLM_INFERENCE_RUN_RECORDING"  # its cap in bytes, a colon and its folder
_UNWRITTEN = ".unwritten"


def is_on() -> bool:
    return VARIABLE in os.environ


def folder() -> Path | None:
    return Path(name) if (name := os.environ.get(VARIABLE)) else None


def recording() -> tuple[Path, int] | None:
    """Its folder and its cap, unless this is another host, container or user than that of `run`."""
    cap, _, path = os.environ.get(RECORDING_VARIABLE, "").partition(":")
    is_beside_run = (links := folder()) is not None and location.is_private(links)
    return (Path(path), int(cap)) if is_beside_run and cap.isdecimal() and os.access(path, os.W_OK) else None


def note_unwritten(cause: str) -> None:
    """A file's name has the cause and its length the count, because a full disk has room for no contents."""
    if links := folder():
        with suppress(OSError):
            path = links / f"{os.getpid()}-{quote(cause[:60], safe='', errors='replace')}{_UNWRITTEN}"
            path.touch(0o600)
            os.truncate(path, path.stat().st_size + 1)


def count_unwritten(links: Path) -> Counter[str]:
    """The reporters' writes that failed, by the cause."""
    counts: Counter[str] = Counter()
    for path in links.glob(f"*{_UNWRITTEN}"):
        counts[unquote(path.stem.partition("-")[2])] += path.stat().st_size or 1
    return counts


def announce(launch: Path) -> None:
    if links := folder():
        with suppress(OSError):
            (links / launch.name).symlink_to(launch)


def withdraw(launch: Path) -> None:
    """Only its own reporter does this. That the launch's folder is gone says little: a later launch may sweep it."""
    if links := folder():
        with suppress(OSError):
            (links / launch.name).unlink()


def has_left() -> bool:
    return (links := folder()) is not None and not links.exists()
