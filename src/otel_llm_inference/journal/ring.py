"""The writing end of a journal's ring. `native/ring.c` is the same in C."""

import ctypes
import os
import threading
import time
from collections.abc import Sequence

import msgspec

from otel_llm_inference import native
from otel_llm_inference.journal import layout
from otel_llm_inference.journal.events import Event, ThreadWait
from otel_llm_inference.journal.storage import OUR_OFFSET, File, Header, lseek, pread, pwrite

encode = msgspec.json.Encoder().encode

if native.extension is not None:
    for kind in Event.__subclasses__():
        if isinstance(tag := kind.__struct_config__.tag, int):
            native.extension.describe_event(kind, tag, kind.__struct_fields__)
    native.extension.describe_event(ThreadWait, -1, ThreadWait.__struct_fields__)


class Ring:
    """Without the extension nothing can catch a SIGBUS, so this one writes through system calls.

    It makes them itself, and not through `File`, since each Python call in a step is paid for on a cold cache.
    """

    def __init__(self, file: File, size: int, snapshot_bytes: int, longest_text: int) -> None:
        self._file = file
        self._gaps = ctypes.create_string_buffer(8)
        self._size = size
        self._snapshot_bytes = snapshot_bytes
        self._longest_text = longest_text
        self._head = self._sequence = 0
        # Re-entrant, because a signal handler or a finaliser can reach a hook in the middle of an append.
        self._lock = threading.RLock()

    def epoch(self) -> int:
        """It changes when a snapshot is due: the reader has found a gap, or enough has been written."""
        pread(self._file.fd, self._gaps, 8, 8 * layout.GAPS_WORD)
        return int.from_bytes(self._gaps.raw, "little") + self._head // self._snapshot_bytes

    def append(self, events: Sequence[Event]) -> bool:
        """False, with nothing written, if the events may have a long text or have a value that JSON lacks."""
        try:
            payload = encode(events)
        except (TypeError, UnicodeEncodeError):
            return False
        if len(payload) > self._longest_text and self._has_long_text(payload):
            return False
        return self.write(payload, len(events))

    def _has_long_text(self, payload: bytes) -> bool:
        return b"\\" in payload or max(map(len, payload.split(b'"')[1::2]), default=0) > self._longest_text

    def write(self, payload: bytes, count: int) -> bool:
        """False, with nothing written, if it would take over half of the ring."""
        with self._lock:
            head = self._head
            record = layout.frame(payload, self._sequence + 1, time.monotonic_ns(), head)
            length, room = len(record), self._size - head % self._size
            if 2 * length > self._size:
                return False
            self._head, self._sequence = head + length, self._sequence + count
            fd, written = self._file.fd, 0
            if lseek(fd, None, os.SEEK_CUR) == OUR_OFFSET:
                written = pwrite(fd, record, min(length, room), layout.RING_OFFSET + head % self._size)
                if length > room:
                    written += pwrite(fd, record[room:], length - room, layout.RING_OFFSET)
                written += pwrite(fd, self._head.to_bytes(8, "little"), 8, 8 * layout.RING_HEAD_WORD)
            if written != length + 8:
                self._file.has_failed = True
        return True

    def move_to(self, file: File) -> int:
        """Go on in another file, and return the position from which it does."""
        with self._lock:
            self._file = file
            Header(file)[layout.RING_HEAD_WORD] = self._head
            return self._head

    def tend(self) -> None:
        """The extension keeps its SIGBUS handler in front here, and takes the next pages' faults without the GIL."""

    def skip(self) -> None:
        """The reader counts the unused sequence number as a lost event."""
        with self._lock:
            self._sequence += 1
