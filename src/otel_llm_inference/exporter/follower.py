"""Follows the journals in a launch's folder and feeds their records to the translator in time order."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from otel_llm_inference.exporter.translator import Translator
from otel_llm_inference.journal import layout, stacks
from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.journal.layout import Record
from otel_llm_inference.journal.reader import JournalReader
from otel_llm_inference.log import logger

POLL_SECONDS = 0.05
# A record is stamped just before it is written, so the newest may still be overtaken from another journal.
HOLD_BACK_NS = 50_000_000
_RECORDS_A_BEAT = 2000


class Follower:
    def __init__(self, folder: Path, translator: Translator, heartbeat: Heartbeat | None = None) -> None:
        self._folder = folder
        self._translator = translator
        self._heartbeat = heartbeat
        self._readers: dict[Path, JournalReader] = translator.forensics.readers if translator.forensics else {}
        self._unreadable: set[Path] = set()
        self._held_back: list[tuple[Record, int]] = []
        self._reported_by_predecessor = heartbeat.read().until if heartbeat else 0
        if translator.forensics:
            translator.forensics.show_life = self._note

    @property
    def writers(self) -> set[int]:
        return {reader.pid for reader in self._readers.values()}

    def poll(self, hold_back: int = HOLD_BACK_NS) -> None:
        now = time.monotonic_ns()
        self._open_new_journals()
        gone = [reader for reader in self._readers.values() if reader.writer_gone()]
        losses = []
        for reader in self._readers.values():
            records, lost = reader.read()
            losses.append((reader.pid, lost))
            self._held_back += [(record, reader.pid) for record in records]
            self._note()
        self._held_back.sort(key=lambda entry: entry[0].time)
        if self._reported_by_predecessor:
            with self._translator.catching_up():
                self._feed(self._reported_by_predecessor)
            self._reported_by_predecessor = 0
        for pid, lost in losses:
            if lost:
                self._translator.overrun(pid, lost)
        until = time.monotonic_ns() if gone or not hold_back else now - hold_back
        self._note(until=until)  # first, so that a successor repeats nothing
        self._feed(until)
        for reader in gone:
            self._translator.process_ended(reader.pid, until)
        for reader in gone:  # only now, since a crash keeps them all
            self._readers.pop(reader.path).close()
            reader.path.unlink(missing_ok=True)
            stacks.path_beside(reader.path).unlink(missing_ok=True)
        self._translator.tick(until)

    def finish(self) -> None:
        self.poll(hold_back=0)
        self._translator.close(time.monotonic_ns())
        while self._readers:
            self._readers.popitem()[1].close()

    def remove_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _feed(self, until: int) -> None:
        due = [entry for entry in self._held_back if entry[0].time <= until]
        del self._held_back[: len(due)]
        for count, (record, pid) in enumerate(due, 1):
            self._translator.feed(record.fact, record.time, pid)
            if not count % _RECORDS_A_BEAT:
                self._note()

    def _note(self, **progress: int) -> None:
        if self._heartbeat is not None:
            with suppress(OSError):
                self._heartbeat.note(**progress)

    def _open_new_journals(self) -> None:
        for path in self._folder.glob(f"*{layout.SUFFIX}"):
            if path not in self._readers and path not in self._unreadable:
                try:
                    self._readers[path] = JournalReader(path)
                except (OSError, ValueError) as error:
                    self._unreadable.add(path)
                    logger.warning("The journal %s is skipped: %s", path, error)
