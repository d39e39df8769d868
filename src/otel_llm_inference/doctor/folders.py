"""Whether the journals and the history can be written, and where."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from otel_llm_inference.blackbox import location
from otel_llm_inference.doctor import Check
from otel_llm_inference.settings import PREFIX, Settings
from otel_llm_inference.store import folder


def checks(chosen: Settings) -> Iterator[Check]:
    yield _journals(chosen)
    yield _history(chosen)


def _existing(path: Path) -> Path:
    """The path itself, or the folder in which it would be made."""
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def _can_be_written(path: Path) -> bool:
    return os.path.isdir(existing := _existing(path)) and os.access(existing, os.W_OK | os.X_OK)


def _journals(chosen: Settings) -> Check:
    if _can_be_written(path := location.of_journals(chosen).absolute()):
        return Check("ok", f"the engine's events are written to journals in {path}")
    fix = f"Set {PREFIX}{'JOURNAL' if chosen.journal_dir else 'BLACKBOX'}_DIR to a folder that can."
    return Check("problem", f"The folder for journals, {path}, cannot be written.", fix)


def _history(chosen: Settings) -> Check:
    if not chosen.history_megabytes:
        text = "The history is off, so `explain`, `report` and `tune` need a recording."
        return Check("note", text, f"Unset {PREFIX}HISTORY_MEGABYTES to keep one.")
    path = folder.of_history(chosen).absolute()
    if obstacle := _obstacle(path, [path] if chosen.blackbox_dir else [path.parent, path]):
        fix = f"Set {PREFIX}BLACKBOX_DIR to a folder that this user can write, on a disk with room."
        return Check("problem", f"The history cannot be kept in {path}: {obstacle}.", fix)
    limits = f"up to {chosen.history_megabytes:,} MB and {chosen.history_hours} hours of requests"
    return Check("ok", f"the history is in {path}, and keeps {limits}")


def _obstacle(path: Path, private: list[Path]) -> str | None:
    if shared := [each for each in private if os.path.lexists(each) and not location.is_private(each)]:
        return f"{shared[0]} is not private to this user"
    if not _can_be_written(path):
        return f"{_existing(path)} cannot be written"
    if (free := shutil.disk_usage(_existing(path)).free) < folder.RESERVE_BYTES:
        return f"its disk has {free >> 20} MB free, and the last {folder.RESERVE_BYTES >> 20} MB are left to the engine"
    return None
