"""The engine's side of a journal. Appending makes no system call and never waits for the reader."""

import fcntl
import hashlib
import mmap
import os
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from msgspec.structs import astuple

from otel_llm_inference.journal import events, layout
from otel_llm_inference.journal.events import Event, LastingEvent

LONGEST_ID = 1024
_HEAD = layout.RING_HEAD_WORD
_ARRIVALS = frozenset((events.RequestReceived, events.RequestQueued))
_WITH_LONG_TEXT = (events.CompileBegan, events.CompileEnded, events.TaskEnded)


class JournalWriter:
    def __init__(self, folder: Path, size: int) -> None:
        self._fd, draft = tempfile.mkstemp(prefix=f"{os.getpid()}-", dir=folder)
        try:
            _reserve(self._fd, size)
            # The kernel drops this lock when the process dies, however it dies, and a fork does not inherit it.
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._map = mmap.mmap(self._fd, size)
            self.header = memoryview(self._map)[: layout.HEADER_BYTES].cast("Q")
            self.header[layout.MAGIC_WORD] = layout.MAGIC
            self.header[layout.VERSION_WORD] = layout.VERSION
            self.header[layout.PID_WORD] = os.getpid()
            self.header[layout.RING_BYTES_WORD] = size - layout.RING_OFFSET
            self.header[layout.EPOCH_WORD] = max(0, time.time_ns() - time.monotonic_ns())
            self.path = Path(draft + layout.SUFFIX)
            os.rename(draft, self.path)
        except OSError:
            os.close(self._fd)
            os.unlink(draft)
            raise
        self._size, self._ring_bytes = size, size - layout.RING_OFFSET
        self._quarter_bytes = min(self._ring_bytes, layout.TAIL_BYTES) // 4
        self._head = 0
        self.quarter = 0  # counts quarters of what a black box would keep. When it changes, restate the roster
        self._has_long_ids = False
        self._sequence = 0
        self._lasting_sequence = 0
        # Re-entrant, because a signal handler or a finaliser can reach a hook in the middle of an append.
        self._lock = threading.RLock()

    @property
    def gaps(self) -> int:
        """How often the reader has found records missing. After a change, restate what it must know."""
        return self.header[layout.GAPS_WORD]

    def append(self, told: Event | list[Event]) -> None:
        """A list of facts, none of them lasting, costs little more than one."""
        try:
            payload: bytes | None = layout.encode(told)
        except (TypeError, UnicodeEncodeError):
            payload = None
        if payload is None or len(payload) > LONGEST_ID:
            payload = self._with_care(told, payload)
            if payload is None:
                return
        with self._lock:
            if isinstance(told, LastingEvent) and self._append_lasting(payload):
                return
            first, head = self._sequence + 1, self._head
            self._sequence += len(told) if type(told) is list else 1
            record = layout.frame(payload, first, time.monotonic_ns(), head)
            length = len(record)
            if 2 * length > self._ring_bytes:
                return  # the reader counts the unused sequence numbers as lost facts
            start = layout.RING_OFFSET + head % self._ring_bytes
            if (room := self._size - start) >= length:
                self._map[start : start + length] = record
            else:
                self._map[start:] = record[:room]
                self._map[layout.RING_OFFSET : layout.RING_OFFSET + length - room] = record[room:]
            self.header[_HEAD] = self._head = head + length
            self.quarter = self._head // self._quarter_bytes

    def _with_care(self, told: Event | list[Event], payload: bytes | None) -> bytes | None:
        """The payload for what is long or could not be encoded. None if it has been written fact by fact."""
        if isinstance(told, list):
            fits = payload is not None and len(payload) < self._quarter_bytes
            if fits and not self._has_long_ids and _ARRIVALS.isdisjoint(map(type, told)):
                return payload
            for fact in told:
                self.append(fact)
            return None
        name = type(told).__name__
        payload = payload or layout.encode_leniently(name, astuple(told))
        if len(payload) > LONGEST_ID and type(told) not in _WITH_LONG_TEXT:
            self._has_long_ids |= type(told) in _ARRIVALS
            if self._has_long_ids:
                return layout.encode_leniently(name, _shorten(astuple(told)))
        return payload

    def _append_lasting(self, payload: bytes) -> bool:
        head = self.header[layout.LASTING_HEAD_WORD]
        record = layout.frame(payload, self._lasting_sequence + 1, time.monotonic_ns(), head)
        if head + len(record) > layout.LASTING_BYTES:
            return False
        start = layout.HEADER_BYTES + head
        self._map[start : start + len(record)] = record
        self._lasting_sequence += 1
        self.header[layout.LASTING_HEAD_WORD] = head + len(record)
        return True

    def close(self) -> None:
        """Tell the reader that this is the end. The mapping stays, since other threads may still append."""
        self.header[layout.CLOSED_WORD] = 1
        os.close(self._fd)


def _shorten(value: Any) -> Any:
    """Clients choose request ids, and a few huge ones would fill the ring."""
    if isinstance(value, str) and len(value) > LONGEST_ID:
        return f"{value[:180]}~{hashlib.blake2b(value.encode(errors='surrogatepass'), digest_size=8).hexdigest()}"
    if isinstance(value, dict):
        return {_shorten(key): each for key, each in value.items()}
    return list(map(_shorten, value)) if isinstance(value, list | tuple) else value


def _reserve(fd: int, size: int) -> None:
    """Claim the disk blocks now: a write to a sparse mapping on a full disk would be a SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, 0, size)
    elif os.write(fd, bytes(size)) < size:
        raise OSError("no room for the journal")
