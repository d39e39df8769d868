"""Carries messages to the writer's process. One that has been put outlives the sender, however that ends.

Messages lie in a ring of shared memory, and a pipe tells where each is. The sender never waits.
"""

import mmap
import os
import struct
import tempfile
from collections.abc import Iterator

_NOTICE = struct.Struct("QQ")  # a message's position and length; a pipe writes so little all at once
_HEADER_BYTES = 8  # the position up to which the receiver has read
_WARM_BYTES = 1 << 20  # an empty ring starts over past this, so that the rest is never paged in


def _memory(size: int) -> int:
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("otel-llm-inference-dump")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.ftruncate(fd, _HEADER_BYTES + size)
    return fd


class _Ring:
    def __init__(self, memory: int) -> None:
        whole = memoryview(mmap.mmap(memory, 0))
        self.tail, self.data = whole[:_HEADER_BYTES].cast("Q"), whole[_HEADER_BYTES:]


class Sender:
    def __init__(self, size: int) -> None:
        memory = _memory(size)
        self._ring = _Ring(memory)
        # The reading end stays open here too: else a writer that has died would be a SIGPIPE.
        notices, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        self.receiver_fds = memory, notices
        self._head = self._start_over = 0
        self.is_open = True

    @property
    def is_empty(self) -> bool:
        return self._ring.tail[0] == self._head

    def put(self, message: bytes) -> bool:
        size, start = len(self._ring.data), self._head
        fits, is_empty = start % size + len(message) <= size, self.is_empty
        if not fits or (is_empty and start % size > _WARM_BYTES):
            start += -start % size
        if is_empty:
            self._start_over = start
        if not self.is_open or start + len(message) - max(self._ring.tail[0], self._start_over) > size:
            return False
        self._ring.data[start % size : start % size + len(message)] = message
        try:
            os.write(self._pipe, _NOTICE.pack(start, len(message)))
        except BlockingIOError:
            return False
        self._head = start + len(message)
        return True

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            for fd in self._pipe, *self.receiver_fds:
                os.close(fd)


class Receiver:
    def __init__(self, memory: int, notices: int) -> None:
        self._ring = _Ring(memory)
        self._notices = notices
        self.has_ended = False

    def take(self) -> Iterator[bytes]:
        """Wait for some messages, or for the sender's end."""
        notices = os.read(self._notices, 64 * _NOTICE.size)
        self.has_ended = not notices
        for start, length in _NOTICE.iter_unpack(notices):
            offset = start % len(self._ring.data)
            message = bytes(self._ring.data[offset : offset + length])
            self._ring.tail[0] = start + length
            yield message
