"""The engine's side of a journal. Appending makes no system call and never waits for the reader."""

import fcntl
import mmap
import operator
import os
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from otel_llm_inference import native, text
from otel_llm_inference.journal import events, layout, ring
from otel_llm_inference.journal.events import Event, LastingEvent

LONGEST_ID = 1024
_WITH_LONG_TEXT = (events.CompileBegan, events.CompileEnded, events.TaskEnded, events.EngineDescribed)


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
        snapshot_bytes = min((size - layout.RING_OFFSET) // 4, layout.SNAPSHOT_EVERY_BYTES)
        self.ring = native.choose(ring.Ring)(memoryview(self._map), snapshot_bytes, LONGEST_ID)
        self._lasting_lock = threading.RLock()

    @property
    def gaps(self) -> int:
        """How often the reader has found records missing."""
        return self.header[layout.GAPS_WORD]

    def append(self, recorded: Sequence[Event]) -> None:
        """Several events cost little more than one."""
        if self.ring.append(recorded):
            return
        plain = [_plain(event) for event in recorded]
        if not self.ring.write(ring.encode(plain), len(plain)):
            for event in plain:
                if not self.ring.write(ring.encode([event]), 1):
                    self.ring.skip()

    def append_snapshot(self, recorded: Sequence[Event]) -> None:
        before = self.header[layout.RING_HEAD_WORD]
        self.append(recorded)
        length = self.header[layout.RING_HEAD_WORD] - before
        self.header[layout.LARGEST_SNAPSHOT_WORD] = max(length, self.header[layout.LARGEST_SNAPSHOT_WORD])

    def append_lasting(self, event: LastingEvent) -> None:
        with self._lasting_lock:
            head = self.header[layout.LASTING_HEAD_WORD]
            record = layout.frame(ring.encode([_plain(event)]), 0, time.monotonic_ns(), head)
            if head + len(record) > layout.LASTING_BYTES:
                self.append([event])
                return
            start = layout.HEADER_BYTES + head
            self._map[start : start + len(record)] = record
            self.header[layout.LASTING_HEAD_WORD] = head + len(record)

    def close(self) -> None:
        """Mark the end for the reader. The mapping stays, since other threads may still append."""
        self.header[layout.CLOSED_WORD] = 1
        os.close(self._fd)


def _plain(value: Any, shortens: bool = True) -> Any:
    """Without numpy's numbers, subclasses or half surrogate pairs, and without ids so long that they fill the ring."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str):
        exact = text.encodable(str.__str__(value))
        return text.name(exact) if shortens and len(value) > LONGEST_ID else exact
    if isinstance(value, Event):
        return type(value)(*_plain(structs.astuple(value), not isinstance(value, _WITH_LONG_TEXT)))
    if isinstance(value, Mapping):
        return {_plain(key): _plain(each, shortens) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [each if type(each) is int else _plain(each, shortens) for each in value]
    return float(value) if isinstance(value, float) else operator.index(value)


def _reserve(fd: int, size: int) -> None:
    """Claim the disk blocks now: a write to a sparse mapping on a full disk would be a SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, 0, size)
    elif os.write(fd, bytes(size)) < size:
        raise OSError("no room for the journal")
