"""The reporter's side of a journal."""

import fcntl
import mmap
import os
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from otel_llm_inference.journal import layout, records
from otel_llm_inference.journal.records import RECORDS_AT_ONCE, Record

_time = attrgetter("time")


class JournalReader:
    """`drain` copies new bytes out of the ring, which is quick. They wait in a backlog to be decoded."""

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
        self._next_sequence = 1
        self._backlog: deque[tuple[int, bytes]] = deque()  # with their positions
        self._lasting: deque[Record] = deque()
        self._decoding: Iterator[list[Record]] = iter(())
        self._decoded: list[Record] = []
        self._draining = threading.Lock()
        self.backlog_bytes = 0
        self._read_before = self.header[layout.READ_SEQUENCE_WORD]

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

    def drain(self) -> None:
        """Any thread may call this. The other methods are for one thread."""
        with self._draining:
            if self._map.closed:
                return
            # This head is read first, so that no record comes out ahead of a lasting event that it needs.
            head = self.header[layout.RING_HEAD_WORD]
            start, self._lasting_cursor = self._lasting_cursor, self.header[layout.LASTING_HEAD_WORD]
            lasting = self._map[layout.HEADER_BYTES + start : layout.HEADER_BYTES + self._lasting_cursor]
            for batch in records.batches(lasting, start, self.pid):
                self._lasting += batch
            if head > self._ring_cursor:
                position, self._ring_cursor = max(self._ring_cursor, head - self._ring_bytes), head
                start = layout.RING_OFFSET + position % self._ring_bytes
                data = self._map[start : start + head - position]
                data += self._map[layout.RING_OFFSET : layout.RING_OFFSET + head - position - len(data)]
                self._backlog.append((position, data))
                self.backlog_bytes += len(data)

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
                position, data = self._backlog.popleft()
                self.backlog_bytes -= len(data)
            self._decoding = records.batches(data, position, self.pid)
        self._decoded += found
        after_gaps, self._next_sequence = records.mark_gaps(found, self._next_sequence)
        for record in after_gaps:
            self.header[layout.GAPS_WORD] += 1
            record.lost = max(0, min(record.missing, record.sequence - 1 - self._read_before))
        return True

    def close(self) -> None:
        with self._draining:
            self.header.release()
            self._map.close()
        os.close(self._fd)
