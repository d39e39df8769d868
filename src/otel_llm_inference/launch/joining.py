"""Opens a process's journal: in the launch that it has inherited, or in a new one, whose reporter it starts."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from otel_llm_inference.blackbox import location
from otel_llm_inference.journal import layout
from otel_llm_inference.journal.writer import JournalWriter
from otel_llm_inference.launch import folders, other_host, under_run
from otel_llm_inference.launch.reporter import InThread, Reporter
from otel_llm_inference.launch.reporter_process import ReporterProcess
from otel_llm_inference.log import logger
from otel_llm_inference.otel_setup import injected_sdk
from otel_llm_inference.settings import Settings


def join(inherited: str | None, settings: Settings, thread: InThread) -> tuple[JournalWriter, Reporter | None]:
    """The journal, and the reporter if this process has started it."""
    try:
        return _join(inherited, settings, thread)
    except Exception:
        _note_absence(Path(inherited) if inherited and location.is_private(Path(inherited)) else under_run.folder())
        raise


def _note_absence(folder: Path | None) -> None:
    """An empty file, for which even a full disk has room, so that the loss is counted."""
    if folder is not None:
        with suppress(OSError):
            (folder / f"{os.getpid()}{layout.ABSENT_SUFFIX}").touch(0o600)


def _join(inherited: str | None, settings: Settings, thread: InThread) -> tuple[JournalWriter, Reporter | None]:
    shared = None
    if inherited is not None and not any(thread.providers):
        if writer := _open_in(Path(inherited), settings):
            return writer, None
        other_host.prepare_reporter()  # the launch began on another host, or is over
        shared = other_host.open_journal(inherited, settings)
    writer, is_first = shared or (folders.open_first_journal(settings), True)
    under_run.announce(writer.path.parent)
    try:
        return writer, _start_reporter(writer.path.parent, settings, thread) if is_first else None
    except Exception:
        shutil.rmtree(writer.path.parent, ignore_errors=True)
        raise


def _open_in(folder: Path, settings: Settings) -> JournalWriter | None:
    try:
        return folders.open_journal(folder, settings) if location.is_private(folder) else None
    except FileNotFoundError:  # that launch is over
        return None


def _start_reporter(folder: Path, settings: Settings, thread: InThread) -> Reporter:
    in_thread = settings.reporter == "thread"
    if in_thread and not any(thread.providers) and (injected := injected_sdk.folders(sys.path)):
        logger.warning("The reporter runs as a process, since a thread would get the SDK in %s.", injected[0])
        in_thread = False
    if not in_thread and not any(thread.providers):
        try:
            (process := ReporterProcess(folder)).start()
            return process
        except OSError as error:
            logger.warning("The reporter runs on a thread, since its process did not start: %s", error)
    return thread.start(folder, settings, thread.providers)
