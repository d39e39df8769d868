"""The engine's side of a journal. Appending never waits for the reader, and with the extension makes no system call."""

import errno
import fcntl
import operator
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import structs

from otel_llm_inference import native, text
from otel_llm_inference.journal import events, layout, ring
from otel_llm_inference.journal.events import Event, LastingEvent
from otel_llm_inference.journal.storage import File, Header, Storage, read_ring, write_ring

LONGEST_ID = 1024
_DIGEST_BYTES = len(f"{1 << events.DIGEST_BITS},")
_WITH_LONG_TEXT = (events.CompileBegan, events.CompileEnded, events.TaskEnded, events.EngineDescribed)


class JournalWriter:
    """One process's journal. It keeps its name when its file is renewed, so that the reader can follow."""

    def __init__(self, folder: Path, size: int) -> None:
        self._ring_bytes = size - layout.RING_OFFSET
        self._lasting = bytearray()  # a copy, from which a new file is filled
        self._lasting_lock = threading.RLock()
        with _draft(folder, size) as (self._file, storage, draft):
            self.header, self.path = Header(storage), Path(draft + layout.SUFFIX)
            self._write_front(self.header)
            _publish(storage, draft, self.path)
        snapshot_bytes = min(self._ring_bytes // 4, layout.SNAPSHOT_EVERY_BYTES)
        kind: Any = native.choose(ring.Ring)  # the extension's takes its own kind of storage
        self.ring = kind(storage, self._ring_bytes, snapshot_bytes, LONGEST_ID)

    def _write_front(self, header: Header) -> None:
        header[layout.VERSION_WORD] = layout.VERSION
        header[layout.PID_WORD] = os.getpid()
        header[layout.RING_BYTES_WORD] = self._ring_bytes
        header[layout.EPOCH_WORD] = max(0, time.time_ns() - time.monotonic_ns())
        header.storage.write(layout.HEADER_BYTES, bytes(self._lasting))
        header[layout.LASTING_HEAD_WORD] = len(self._lasting)
        header[layout.MAGIC_WORD] = layout.MAGIC

    def fault(self) -> str | None:
        """What has happened to the file, if the reader or a black box can no longer rely on it."""
        if self.header[layout.DISMISSED_WORD] or self.header[layout.CLOSED_WORD]:
            return None
        try:
            status = os.lstat(self.path)
        except FileNotFoundError:
            return "was removed"
        if not os.path.samestat(status, self._file.status):
            return "was replaced"
        with self._lasting_lock:  # a write near the end gives a shortened file its size back
            has_lasting = self.header.storage.read(layout.HEADER_BYTES, len(self._lasting)) == self._lasting
        has_size = status.st_size == layout.RING_OFFSET + self._ring_bytes
        if self.header.storage.has_failed or self.header.is_emptied or not (has_lasting and has_size):
            return "was emptied or could not be written"
        return None

    def renew(self) -> None:
        """Move to a new file of the same name, with the newest records that can still be read."""
        try:
            with _draft(self.path.parent, layout.RING_OFFSET + self._ring_bytes) as (file, storage, draft):
                self._move_to(storage)
                _publish(storage, draft, self.path)
        except OSError:
            if self.header.storage.has_failed and self._file.is_open:  # or our silence would pass for a stall
                with suppress(OSError):
                    os.ftruncate(self._file.fd, 0)
            raise
        self._file.close()  # only now, since its lock tells the reader that we are alive
        self._file = file

    def _move_to(self, storage: Storage) -> None:
        before = self.header.storage
        with self._lasting_lock:
            storage.write(0, before.read(0, layout.HEADER_BYTES))
            self._write_front(Header(storage))
            self.header.storage = storage
        head = self.ring.move_to(storage)
        start = max(0, head - self._ring_bytes * 3 // 4)  # other threads go on appending, over the oldest records
        write_ring(storage, self._ring_bytes, start, read_ring(before.read, self._ring_bytes, start, head))

    @property
    def gaps(self) -> int:
        """How often the reader has found records missing."""
        return self.header[layout.GAPS_WORD]

    def append(self, recorded: Sequence[Event]) -> None:
        """Several events cost little more than one."""
        if self.ring.append(recorded):
            return
        plain = [_plain(event) for event in _limit_digests(recorded, self._ring_bytes // 4)]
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
            payload, head = ring.encode([_plain(event)]), len(self._lasting)
            record = layout.frame(payload, 0, time.monotonic_ns(), head)
            if head + len(record) > layout.LASTING_BYTES:
                self.append([event])
                return
            self._lasting += record
            self.header.storage.write(layout.HEADER_BYTES + head, record)
            self.header[layout.LASTING_HEAD_WORD] = len(self._lasting)

    def close(self) -> None:
        """Mark the end for the reader. Other threads may still append, to no effect."""
        self.header[layout.CLOSED_WORD] = 1
        self._file.close()


@contextmanager
def _draft(folder: Path, size: int) -> Iterator[tuple[File, Storage, str]]:
    """A new, locked file with a name that no reader looks for. It is removed if the block fails."""
    fd, name = tempfile.mkstemp(prefix=f"{os.getpid()}-", dir=folder)
    file = File(fd)
    storage: Storage = file
    try:
        _reserve(fd, size)
        # The kernel drops this lock when the process dies, however it dies, and a fork does not inherit it.
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        storage = native.extension.guarded_mapping(fd, size) if native.extension else file
        yield file, storage, name
    except OSError:
        storage.has_failed = True
        file.close()
        Path(name).unlink(missing_ok=True)
        raise


def _publish(storage: Storage, draft: str, path: Path) -> None:
    if storage.has_failed:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.rename(draft, path)


def _limit_digests(recorded: Sequence[Event], room: int) -> Iterator[Event]:
    """Leave out the prefix digests that do not fit in `room` bytes, which would otherwise overwrite unread steps."""
    for event in recorded:
        size = (
            _DIGEST_BYTES * (len(event.digests) + len(event.samples)) if isinstance(event, events.BlocksHashed) else 0
        )
        if size <= room:
            room -= size
            yield event


def _plain(value: Any, shortens: bool = True) -> Any:
    """Without numpy's numbers, subclasses or half surrogate pairs, and without ids so long that they fill the ring."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str):
        exact = text.encodable(str.__str__(value))
        return text.name(exact) if shortens and len(value) > LONGEST_ID else exact
    if isinstance(value, Event | events.ThreadWait):
        return type(value)(*_plain(structs.astuple(value), not isinstance(value, _WITH_LONG_TEXT)))
    if isinstance(value, Mapping):
        return {_plain(key): _plain(each, shortens) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [each if type(each) is int else _plain(each, shortens) for each in value]
    return float(value) if isinstance(value, float) else operator.index(value)


def _reserve(fd: int, size: int) -> None:
    """Claim the disk blocks now. A copy-on-write file system does not promise them, so one write is tried too."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, 0, size)
        os.pwrite(fd, bytes(layout.HEADER_BYTES), 0)
    elif os.pwrite(fd, bytes(size), 0) < size:
        raise OSError("no room for the journal")
