"""The journals in a launch's folder. A thread empties their rings, so that a busy reader loses nothing."""

import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from otel_llm_inference.journal import doorbell, layout
from otel_llm_inference.journal.reader import JournalReader
from otel_llm_inference.log import logger

DRAIN_SECONDS = 0.1
BURST_DRAIN_SECONDS = 0.01  # while a ring fills at more than a lap in two seconds
MAX_BACKLOG_BYTES = 48 << 20  # past this, the rings are left to be overrun


class Journals:
    """The readers of all the journals in a launch's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.readers: tuple[JournalReader, ...] = ()
        self.unread = 0  # processes whose journal is absent or cannot be read
        self._seen: set[tuple[str, int]] = set()  # names and inodes, since a journal that was skipped may be renewed
        self._closed = threading.Event()

    @property
    def writers(self) -> set[int]:
        return {reader.pid for reader in self.readers}

    @property
    def emptied(self) -> set[int]:
        """The processes that cannot be heard until their journal is renewed."""
        return {reader.pid for reader in self.readers if reader.header.is_emptied}

    def start_draining(self) -> None:
        self.open_new()
        self.drain()
        threading.Thread(target=self._keep_draining, name="otel-llm-inference journals", daemon=True).start()

    def _keep_draining(self) -> None:
        seconds, laps = BURST_DRAIN_SECONDS, 0.0
        while not self._closed.wait(seconds):
            if sum(reader.backlog_bytes for reader in self.readers) < MAX_BACKLOG_BYTES:
                self.drain()
            before, laps = laps, sum(reader.laps for reader in self.readers)
            seconds = BURST_DRAIN_SECONDS if laps - before > seconds / 2 else DRAIN_SECONDS

    def drain(self) -> None:
        for reader in self.readers:
            reader.drain()

    def open_new(self) -> None:
        with suppress(FileNotFoundError):
            suffixes = layout.SUFFIX, layout.ABSENT_SUFFIX
            files = {(each.name, each.inode()) for each in os.scandir(self.folder) if each.name.endswith(suffixes)}
            for name in {name for name, _ in files - self._seen} - {reader.path.name for reader in self.readers}:
                if name.endswith(layout.ABSENT_SUFFIX):
                    self.unread += 1
                    continue
                try:
                    self.readers += (JournalReader(self.folder / name),)
                except (OSError, ValueError) as error:
                    self.unread += 1
                    logger.warning("The journal %s is skipped: %s", self.folder / name, error)
            self._seen = files

    def remove(self, reader: JournalReader) -> None:
        self.readers = tuple(each for each in self.readers if each is not reader)
        reader.close()
        reader.path.unlink(missing_ok=True)
        doorbell.stacks_path(reader.path).unlink(missing_ok=True)
        doorbell.path_beside(reader.path).unlink(missing_ok=True)

    def close(self) -> None:
        self._closed.set()
        readers, self.readers = self.readers, ()
        for reader in readers:
            reader.header[layout.DISMISSED_WORD] = 1
            reader.close()

    def remove_folder(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
