"""The writing end of a journal's ring. `native/ring.c` is the same in C."""

import threading
import time
from collections.abc import Sequence

import msgspec

from otel_llm_inference import native
from otel_llm_inference.journal import layout
from otel_llm_inference.journal.events import Event
from otel_llm_inference.journal.storage import Header, Storage, write_ring

encode = msgspec.json.Encoder().encode

if native.extension is not None:
    for kind in Event.__subclasses__():
        if isinstance(tag := kind.__struct_config__.tag, int):
            native.extension.describe_event(kind, tag, kind.__struct_fields__)


class Ring:
    """Without the extension nothing can catch a SIGBUS, so this one writes through system calls."""

    def __init__(self, storage: Storage, size: int, snapshot_bytes: int, longest_text: int) -> None:
        self._header = Header(storage)
        self._size = size
        self._snapshot_bytes = snapshot_bytes
        self._longest_text = longest_text
        self._head = self._sequence = 0
        # Re-entrant, because a signal handler or a finaliser can reach a hook in the middle of an append.
        self._lock = threading.RLock()

    def epoch(self) -> int:
        """It changes when a snapshot is due: the reader has found a gap, or enough has been written."""
        return self._header[layout.GAPS_WORD] + self._head // self._snapshot_bytes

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
            if 2 * len(record) > self._size:
                return False
            self._head, self._sequence = head + len(record), self._sequence + count
            write_ring(self._header.storage, self._size, head, record)
            self._header[layout.RING_HEAD_WORD] = self._head
        return True

    def move_to(self, storage: Storage) -> int:
        """Go on in another file, and return the position from which it does."""
        with self._lock:
            self._header = Header(storage)
            self._header[layout.RING_HEAD_WORD] = self._head
            return self._head

    def tend(self) -> None:
        """The extension keeps its SIGBUS handler in front here, and takes the next pages' faults without the GIL."""

    def skip(self) -> None:
        """The reader counts the unused sequence number as a lost event."""
        with self._lock:
            self._sequence += 1
