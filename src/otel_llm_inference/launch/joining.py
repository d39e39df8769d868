"""Opens a process's journal: in the launch that it has inherited, or in a new one, whose reporter it starts."""

import hashlib
import os
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from otel_llm_inference.blackbox import location
from otel_llm_inference.journal import layout
from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.journal.writer import JournalWriter
from otel_llm_inference.launch import folders, ray_variables, under_run
from otel_llm_inference.launch.reporter import InThread, Reporter
from otel_llm_inference.launch.reporter_process import ReporterProcess
from otel_llm_inference.log import logger
from otel_llm_inference.otel_setup import injected_sdk
from otel_llm_inference.settings import Settings

_RESOURCE = "OTEL_RESOURCE_ATTRIBUTES"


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
        _prepare_reporter_on_other_host()  # the launch began on another host, or is over
        shared = _open_journal_on_other_host(inherited, settings)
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


def _open_journal_on_other_host(inherited: str, settings: Settings) -> tuple[JournalWriter, bool] | None:
    """The processes on this host of a launch that began on another share a folder, and so a reporter.

    Return the journal and whether this process is the first on its host, or None if the folder cannot be used.
    """
    name = location.LAUNCH_PREFIX + hashlib.blake2b(os.fsencode(inherited), digest_size=6).hexdigest()
    try:
        folder = folders.chosen_parent(settings) / name
        try:
            folder.mkdir(0o700)
        except FileExistsError:
            return (folders.open_journal(folder, settings), False) if location.is_private(folder) else None
        Heartbeat.create(folder)
        return folders.open_journal(folder, settings), True
    except OSError:
        return None


def _prepare_reporter_on_other_host() -> None:
    """An instance id that came with the launch's variables would make two hosts write the same series."""
    pairs = os.environ.get(_RESOURCE, "").split(",")
    for at, pair in enumerate(pairs):
        if pair.partition("=")[0].strip() == "service.instance.id":
            pairs[at] = f"{pair.rstrip()}@{quote(socket.gethostname())}"
            os.environ[_RESOURCE] = ",".join(pairs)
    if ray_variables.withheld:
        names = ", ".join(ray_variables.withheld)
        logger.warning("Set %s on this host too: Ray would show what may be a secret, so it was not passed on.", names)
