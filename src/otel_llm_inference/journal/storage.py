"""Where a journal's bytes are. No access raises SIGBUS, even if the file is emptied or its disk is full."""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from otel_llm_inference.journal import layout

# Unlike `os.pwrite`, these keep the GIL. A hook that gave it up could wait 5 ms to get it back.
_libc = ctypes.PyDLL(None)
pread, pwrite, lseek = _libc.pread, _libc.pwrite, _libc.lseek
pread.argtypes = pwrite.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_long
OUR_OFFSET = 0x4C4C4D4A


class Storage(Protocol):
    """A `File`, or the extension's mapping of one."""

    has_failed: bool  # a write did not reach the file

    def read(self, offset: int, length: int) -> bytes: ...

    def write(self, offset: int, data: bytes) -> None: ...


class File:
    """An open journal that is reached through system calls. What cannot be read is zeros."""

    def __init__(self, fd: int) -> None:
        self.fd, self.status, self.has_failed = fd, os.fstat(fd), False
        os.lseek(fd, OUR_OFFSET, os.SEEK_SET)

    @property
    def is_open(self) -> bool:
        """The program may close our descriptor and open a file under that number. An unlikely offset marks ours."""
        return bool(lseek(self.fd, None, os.SEEK_CUR) == OUR_OFFSET)

    def read(self, offset: int, length: int) -> bytes:
        data = ctypes.create_string_buffer(length)
        if self.is_open:
            pread(self.fd, data, length, offset)
        return data.raw

    def write(self, offset: int, data: bytes) -> None:
        if not self.is_open or pwrite(self.fd, data, len(data), offset) != len(data):
            self.has_failed = True

    def close(self) -> None:
        fd, is_open, self.fd = self.fd, self.is_open, -1
        if is_open:
            with suppress(OSError):  # some file systems report a failed write here
                os.close(fd)


class Header:
    """A journal's header, as an array of words."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def __getitem__(self, word: int) -> int:
        return int.from_bytes(self.storage.read(8 * word, 8), "little")

    def __setitem__(self, word: int, value: int) -> None:
        self.storage.write(8 * word, value.to_bytes(8, "little"))

    def settled(self, word: int) -> int:
        """The kernel may copy a word byte by byte while another process changes it, so two reads must agree."""
        value = self[word]
        while value != (value := self[word]):
            pass
        return value

    @property
    def is_emptied(self) -> bool:
        return self[layout.MAGIC_WORD] != layout.MAGIC


def read_ring(read: Callable[[int, int], bytes], ring_bytes: int, start: int, end: int) -> bytes:
    """The bytes between two positions in the endless stream. `read` takes an offset and a length."""
    at = start % ring_bytes
    data = read(layout.RING_OFFSET + at, min(end - start, ring_bytes - at))
    return data + read(layout.RING_OFFSET, end - start - len(data))


def write_ring(storage: Storage, ring_bytes: int, position: int, data: bytes) -> None:
    at = position % ring_bytes
    storage.write(layout.RING_OFFSET + at, data[: ring_bytes - at])
    if len(data) > ring_bytes - at:
        storage.write(layout.RING_OFFSET, data[ring_bytes - at :])
