"""This process's part in a launch: one program's processes on one host, and their one reporter.

Nothing is started until the first event. The first process to have one makes the launch's folder and
starts the reporter; its children find the folder through an inherited variable. Every process imports
this module, so the modules that only an engine's process needs are imported late.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from otel_llm_inference.launch.reporter import InThread, Reporter
from otel_llm_inference.log import logger
from otel_llm_inference.otel_setup.sdk_setup import EXIT_SECONDS, exit_wait
from otel_llm_inference.patching import errors, guard
from otel_llm_inference.settings import Settings

if TYPE_CHECKING:
    from otel_llm_inference.journal.events import Event, LastingEvent
    from otel_llm_inference.journal.writer import JournalWriter
    from otel_llm_inference.launch.watchdog import Watchdog

FOLDER_VARIABLE = "_OTEL_LLM_INFERENCE_LAUNCH"

settings = Settings()
_thread: InThread
_may_join = False
_writer: JournalWriter | None = None
_reporter: Reporter | None = None
_watchdog: Watchdog | None = None
_joining = threading.RLock()
_flushes: set[Callable[[], None]] = set()
_descriptions: dict[tuple[type, str, str], LastingEvent] = {}


def configure(chosen: Settings, thread: InThread) -> None:
    global settings, _thread, _may_join
    settings, _thread, _may_join = chosen, thread, True
    guard.listen(_report_hook)


def is_on() -> bool:
    return _may_join


def was_inherited() -> bool:
    return FOLDER_VARIABLE in os.environ


def record(*recorded: Event) -> None:
    if writer := _writer or _join():
        writer.append(recorded)


def record_snapshot(*recorded: Event) -> None:
    if writer := _writer or _join():
        writer.append_snapshot(recorded)


def record_lasting(event: LastingEvent) -> None:
    if writer := _writer or _join():
        writer.append_lasting(event)


def describe(event: LastingEvent) -> None:
    """Record what others depend on: once, and again in any journal that a fork of this process opens."""
    key = type(event), getattr(event, "engine", ""), getattr(event, "topic", "")
    if _descriptions.get(key) != event:
        record_lasting(event)
        _descriptions[key] = event


def discard(engine: str) -> None:
    """The program has dropped this engine, so a fork need not describe it again."""
    from otel_llm_inference.journal.events import EngineDiscarded

    record(EngineDiscarded(engine))
    for key in [key for key in list(_descriptions) if key[1] == engine]:
        _descriptions.pop(key, None)


def flush_soon(flush: Callable[[], None]) -> None:
    """For events that wait to share the next record, in case none follows."""
    _flushes.add(flush)


def _flush() -> None:
    for flush in _flushes.copy():
        _flushes.discard(flush)
        flush()


def _flush_last() -> None:
    if _watchdog is not None:
        with suppress(OSError):
            _watchdog.repair.run(is_last_chance=True)
    _flush()


def gaps() -> int:
    return _writer.gaps if _writer is not None else 0


def epoch() -> int:
    """It changes when a snapshot is due."""
    return _writer.ring.epoch() if _writer is not None else 0


def write_to(writer: JournalWriter | None) -> None:
    global _writer
    _writer = writer
    if extension := sys.modules.get("otel_llm_inference.native._speedups"):
        extension.write_to(writer and writer.ring)


def leave(seconds: float = EXIT_SECONDS) -> None:
    """Close the journal and, in the launching process, wait briefly for the reporter to send what is left."""
    global _reporter, _watchdog, _may_join
    _flush_last()
    with _joining:
        writer, reporter, watchdog = _writer, _reporter, _watchdog
        _reporter, _watchdog, _may_join = None, None, False
        write_to(None)
        _descriptions.clear()
    if watchdog is not None:
        watchdog.stop()
    if writer is not None:
        _note_ending(writer, None)
        writer.close()
    if reporter is not None:
        os.environ.pop(FOLDER_VARIABLE, None)
        reporter.finish(seconds)


def _report_hook(hook: str, state: str) -> None:
    if _writer is not None:
        from otel_llm_inference.journal.events import HookChanged

        _writer.append_lasting(HookChanged(hook, state))


def _join() -> JournalWriter | None:
    global _reporter, _may_join
    with _joining:
        if _writer is None and _may_join:
            try:
                from otel_llm_inference.launch import joining

                writer, _reporter = joining.join(os.environ.get(FOLDER_VARIABLE), settings, _thread)
            except Exception as error:
                _may_join = False
                logger.warning(
                    "This process will send no telemetry: %s. Journals need a writable "
                    "OTEL_LLM_INFERENCE_BLACKBOX_DIR or temporary folder.",
                    error,
                )
                return None
            write_to(writer)
            os.environ[FOLDER_VARIABLE] = str(writer.path.parent)
            _start_watchdog(writer)
            for hook, state in guard.states().items():
                _report_hook(hook, state)
            for event in _descriptions.values():
                writer.append_lasting(event)
        return _writer


def _start_watchdog(writer: JournalWriter) -> None:
    global _watchdog
    from otel_llm_inference.launch.reporter_process import ReporterProcess
    from otel_llm_inference.launch.watchdog import Watchdog

    with suppress(OSError):
        _watchdog = Watchdog(writer, ReporterProcess(writer.path.parent).check, _flush)
    if (util := sys.modules.get("multiprocessing.util")) and _reporter is None:
        util.Finalize(None, _note_exit, exitpriority=-100)  # a forked child runs these, and no atexit function


def _forget_parent() -> None:
    global _reporter, _watchdog, _thread, _joining
    if _writer is not None:
        _thread = _thread._replace(providers=(None, None))  # the parent's reporter serves this child too
    if _watchdog is not None:
        _watchdog.close()
    _reporter, _watchdog, _joining = None, None, threading.RLock()
    _flushes.clear()
    write_to(None)


def _note_exit() -> None:
    _flush_last()
    if _writer is not None:
        _note_ending(_writer, sys.exception() or getattr(sys, "last_value", None))


def _note_ending(writer: JournalWriter, error: BaseException | None) -> None:
    from otel_llm_inference.journal.events import ProcessEnding

    writer.append([ProcessEnding(*errors.at_end(error))])


def _at_exit() -> None:
    _note_exit()
    # Other processes keep their journal open to the last: the reporter sees their end from outside.
    if _reporter is not None:
        with exit_wait() as seconds:
            leave(seconds)
    elif _watchdog is not None:
        _watchdog.stop()


os.register_at_fork(after_in_child=_forget_parent)
atexit.register(_at_exit)
