"""Finds room for a launch's journals."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from otel_llm_inference.blackbox import location
from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.journal.writer import JournalWriter
from otel_llm_inference.log import logger
from otel_llm_inference.settings import Settings

SMALLEST_BYTES = 256 << 10


def open_journal(folder: Path, settings: Settings) -> JournalWriter:
    """On a disk that is nearly full, a small journal is better than none."""
    try:
        return JournalWriter(folder, settings.journal_megabytes << 20)
    except OSError:
        writer = JournalWriter(folder, SMALLEST_BYTES)
    logger.warning("%s has little room, so this process's journal is only %d KB.", folder, SMALLEST_BYTES >> 10)
    return writer


def open_first_journal(settings: Settings) -> JournalWriter:
    """Make the launch's folder, with this process's journal in it."""
    try:
        return _open_under(lambda: chosen_parent(settings), settings)
    except OSError as error:
        writer = _open_under(lambda: Path(tempfile.gettempdir()), settings)
        logger.warning("Journals go to the temporary folder, since their own cannot be used: %s", error)
        return writer


def chosen_parent(settings: Settings) -> Path:
    if not settings.journal_dir:
        return location.make(settings)
    os.makedirs(settings.journal_dir, 0o700, exist_ok=True)
    return Path(settings.journal_dir)


def _open_under(parent: Callable[[], Path], settings: Settings) -> JournalWriter:
    folder = Path(tempfile.mkdtemp(prefix=location.LAUNCH_PREFIX, dir=parent()))
    try:
        Heartbeat.create(folder)
        return open_journal(folder, settings)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
