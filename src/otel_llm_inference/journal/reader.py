"""The reporter's side of a journal."""

import fcntl
import mmap
import os
from pathlib import Path

from otel_llm_inference.journal import layout
from otel_llm_inference.journal.layout import Record


class JournalReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        try:
            if os.fstat(self._fd).st_size <= layout.RING_OFFSET:
                raise ValueError("it is too short to be a journal")
            self._map = mmap.mmap(self._fd, 0)
            self.header = memoryview(self._map)[: layout.HEADER_BYTES].cast("Q")
            layout.check_header(self.header)
        except (OSError, ValueError):
            os.close(self._fd)
            raise
        self.pid = self.header[layout.PID_WORD]
        self._ring_bytes = len(self._map) - layout.RING_OFFSET
        self._lasting_cursor = 0
        self._ring_cursor = 0
        self._sequence = 0

    def writer_gone(self) -> bool:
        if self.header[layout.CLOSED_WORD]:
            return True
        if self.pid == os.getpid():
            return False  # a process never conflicts with its own lock
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def read(self) -> tuple[list[Record], int]:
        """Return the new records, and how many were overwritten or damaged before they could be read."""
        # The ring is read first, so that no record comes out ahead of a lasting fact that it needs.
        records = self._read_ring()
        lost = 0
        if records:
            lost = records[-1].sequence - self._sequence - len(records)
            if lost:
                self.header[layout.GAPS_WORD] += 1
            if not self._sequence:  # what an earlier reporter has read is not lost
                lost -= min(self.header[layout.READ_SEQUENCE_WORD], records[0].sequence - 1)
            self._sequence = self.header[layout.READ_SEQUENCE_WORD] = records[-1].sequence
        return self._read_lasting() + records, lost

    def _read_lasting(self) -> list[Record]:
        start, self._lasting_cursor = self._lasting_cursor, self.header[layout.LASTING_HEAD_WORD]
        data = self._map[layout.HEADER_BYTES + start : layout.HEADER_BYTES + self._lasting_cursor]
        return list(layout.scan(data, start))

    def _read_ring(self) -> list[Record]:
        head = self.header[layout.RING_HEAD_WORD]
        position = max(self._ring_cursor, head - self._ring_bytes)
        self._ring_cursor = head
        start = layout.RING_OFFSET + position % self._ring_bytes
        data = self._map[start : start + head - position]
        data += self._map[layout.RING_OFFSET : layout.RING_OFFSET + head - position - len(data)]
        return list(layout.scan(data, position))

    def close(self) -> None:
        self.header.release()
        self._map.close()
        os.close(self._fd)
