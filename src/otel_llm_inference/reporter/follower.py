"""Follows the journals in a launch's folder and feeds their records to the translator in time order."""

import shutil
import time
from pathlib import Path

from otel_llm_inference.journal import layout
from otel_llm_inference.journal.layout import Record
from otel_llm_inference.journal.reader import JournalReader
from otel_llm_inference.log import logger
from otel_llm_inference.reporter.translator import Translator

POLL_SECONDS = 0.05
# A record is stamped just before it is written, so the newest may still be overtaken from another journal.
HOLD_BACK_NS = 50_000_000


class Follower:
    def __init__(self, folder: Path, translator: Translator) -> None:
        self._folder = folder
        self._translator = translator
        self._readers: dict[Path, JournalReader] = {}
        self._unreadable: set[Path] = set()
        self._held_back: list[tuple[Record, int]] = []

    @property
    def writers(self) -> set[int]:
        return {reader.pid for reader in self._readers.values()}

    def poll(self, hold_back: int = HOLD_BACK_NS) -> None:
        now = time.monotonic_ns()
        self._open_new_journals()
        gone = [reader for reader in self._readers.values() if reader.writer_gone()]
        for reader in self._readers.values():
            records, lost = reader.read()
            if lost:
                self._translator.overrun(reader.pid, lost)
            self._held_back += [(record, reader.pid) for record in records]
        self._held_back.sort(key=lambda entry: entry[0].time)
        until = time.monotonic_ns() if gone or not hold_back else now - hold_back
        due = [entry for entry in self._held_back if entry[0].time <= until]
        del self._held_back[: len(due)]
        for record, pid in due:
            self._translator.feed(record.fact, record.time, pid)
        for reader in gone:
            self._translator.process_ended(reader.pid, until)
            self._readers.pop(reader.path).close()
            reader.path.unlink(missing_ok=True)
        self._translator.tick(until)

    def finish(self) -> None:
        self.poll(hold_back=0)
        self._translator.close(time.monotonic_ns())
        while self._readers:
            self._readers.popitem()[1].close()

    def remove_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _open_new_journals(self) -> None:
        for path in self._folder.glob(f"*{layout.SUFFIX}"):
            if path not in self._readers and path not in self._unreadable:
                try:
                    self._readers[path] = JournalReader(path)
                except (OSError, ValueError) as error:
                    self._unreadable.add(path)
                    logger.warning("A journal is skipped: %s", error)
