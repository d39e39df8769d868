"""The reporter's side of a journal."""

import fcntl
import os
import threading
import zlib
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from otel_llm_inference.journal import layout, records, tail
from otel_llm_inference.journal.records import RECORDS_AT_ONCE, Record
from otel_llm_inference.journal.storage import File, Header, read_ring

# A longer backlog is compressed, so that a burst neither fills it nor takes much memory.
PLAIN_BACKLOG_BYTES = 4 << 20
_time = attrgetter("time")


class JournalReader:
    """`drain` copies new bytes out of the ring, which is quick. They wait in a backlog to be decoded."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = _open(path)
        self.header = Header(self._file)
        self.pid = self.header[layout.PID_WORD]
        self._ring_bytes = self._file.status.st_size - layout.RING_OFFSET
        self._lasting_cursor = 0
        self._ring_cursor = 0
        self._next_sequence = 1
        self._backlog: deque[tuple[int, bytes, bool]] = deque()  # with their positions, and whether compressed
        self._lasting: deque[Record] = deque()
        self._decoding: Iterator[list[Record]] = iter(())
        self._decoded: list[Record] = []
        self._draining = threading.RLock()
        self.backlog_bytes = 0
        self._read_before = self.header[layout.READ_SEQUENCE_WORD]
        self._gaps = self.header[layout.GAPS_WORD]

    def writer_gone(self) -> bool:
        with self._draining:
            # A writer lets go of its old file only once the new one has the name, so the name is looked at last.
            return self._is_let_go() and not (self._follow_renewal() and not self._is_let_go())

    def _is_let_go(self) -> bool:
        if self.header[layout.CLOSED_WORD]:
            return True
        if self.pid == os.getpid():
            return False  # a process never conflicts with its own lock
        try:
            fcntl.lockf(self._file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def drain(self) -> None:
        """Any thread may call this. The other methods are for one thread."""
        with self._draining:
            if self._file.is_open:
                self._follow_renewal()
                self._copy_new()

    @property
    def laps(self) -> float:
        """How much has been drained so far, in sizes of the ring."""
        return self._ring_cursor / self._ring_bytes

    def _follow_renewal(self) -> bool:
        """Go on in the file that now has the journal's name, if that is a new one."""
        with suppress(OSError, ValueError):
            if not os.path.samestat(os.lstat(self.path), self._file.status):
                self._copy_new()
                before, self._file = self._file, _open(self.path)
                self.header.storage = self._file
                before.close()
                self._ask_for_snapshot()  # the new file may lack the last one, and a black box needs it
                return True
        return False

    def _copy_new(self) -> None:
        if self.header.is_emptied:
            return
        # This head is read first, so that no record comes out ahead of a lasting event that it needs.
        head = self.header.settled(layout.RING_HEAD_WORD)
        start, end = self._lasting_cursor, min(self.header.settled(layout.LASTING_HEAD_WORD), layout.LASTING_BYTES)
        if end > start:
            self._lasting_cursor = end
            for batch in records.batches(self._file.read(layout.HEADER_BYTES + start, end - start), start, self.pid):
                self._lasting += batch
        if head > self._ring_cursor:
            position, self._ring_cursor = max(self._ring_cursor, head - self._ring_bytes), head
            data = read_ring(self._file.read, self._ring_bytes, position, head)
            if is_compressed := self.backlog_bytes > PLAIN_BACKLOG_BYTES:
                data = zlib.compress(data, zlib.Z_BEST_SPEED)
            self._backlog.append((position, data, is_compressed))
            self.backlog_bytes += len(data)

    def _ask_for_snapshot(self) -> None:
        with self._draining:
            self._gaps += 1
            self.header[layout.GAPS_WORD] = self._gaps

    def cut_tail(self) -> bytes:
        """The journal's end, for a black box. The open file still has it if its name has been removed."""
        with self._draining:
            return tail.cut(self._file)

    def take(self, until: int) -> tuple[list[Record], int]:
        """The oldest records that have been drained, and the time up to which they are all: `until`, or less."""
        decoded = self._decoded
        while len(decoded) < RECORDS_AT_ONCE and self._decode_more():
            pass
        count = bisect_right(decoded, until, key=_time)
        if count >= RECORDS_AT_ONCE:
            until = min(until - 1, decoded[count - 1].time)
        taken, self._decoded = decoded[:count], decoded[count:]
        if taken:
            read = taken[-1].sequence + len(taken[-1].events) - 1
            self.header[layout.READ_SEQUENCE_WORD] = max(self._read_before, read)
        while self._lasting and self._lasting[0].time <= until:
            record = self._lasting.popleft()
            taken.insert(bisect_right(taken, record.time, key=_time), record)
        return taken, until

    def _decode_more(self) -> bool:
        while (found := next(self._decoding, None)) is None:
            if not self._backlog:
                return False
            with self._draining:
                position, data, is_compressed = self._backlog.popleft()
                self.backlog_bytes -= len(data)
            self._decoding = records.batches(zlib.decompress(data) if is_compressed else data, position, self.pid)
        self._decoded += found
        after_gaps, self._next_sequence = records.mark_gaps(found, self._next_sequence)
        for record in after_gaps:
            self._ask_for_snapshot()
            record.lost = max(0, min(record.missing, record.sequence - 1 - self._read_before))
        return True

    def close(self) -> None:
        with self._draining:
            self._file.close()


def _open(path: Path) -> File:
    file = File(os.open(path, os.O_RDWR | os.O_NOFOLLOW))
    try:
        if file.status.st_size <= layout.RING_OFFSET:
            raise ValueError("it is too short to be a journal")
        layout.check_header(tail.header(file.read(0, layout.HEADER_BYTES)))
    except ValueError:
        file.close()
        raise
    return file
