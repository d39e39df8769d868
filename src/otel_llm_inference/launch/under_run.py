"""What a launch and `otel-llm-inference run` know of each other, through a folder that `run` makes.

A launch's journals can end up anywhere, and its reporter is detached, so it leaves a link to its folder there.
"""

import os
from contextlib import suppress
from pathlib import Path

VARIABLE = "_OTEL_LLM_INFERENCE_RUN"  # empty if `run` could make no folder


def is_on() -> bool:
    return VARIABLE in os.environ


def folder() -> Path | None:
    return Path(name) if (name := os.environ.get(VARIABLE)) else None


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
