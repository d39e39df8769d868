"""Carries messages to the writer's process. One that has been put outlives the sender, however that ends.

Messages lie in a ring of shared memory, each after its length, so putting one makes no system call. Nothing is
ever written to the pipe: the kernel closes it when the sender ends.
"""

import mmap
import os
import select
import tempfile
from collections.abc import Iterator

from otel_llm_inference import native

_WORD_BYTES = 8
_HEAD, _TAIL = range(2)  # the bytes put and the bytes taken so far


def _memory(size: int) -> int:
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("otel-llm-inference-dump")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.ftruncate(fd, 2 * _WORD_BYTES + size)
    return fd


def _open(memory: int) -> tuple[memoryview, memoryview]:
    # Paged in now, since a first touch costs a step more than the copy does.
    whole = memoryview(mmap.mmap(memory, 0, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)))
    return whole[: 2 * _WORD_BYTES].cast("Q"), whole[2 * _WORD_BYTES :]


def put_message(words: memoryview, ring: memoryview, message: bytes) -> bool:
    frame, head = len(message).to_bytes(_WORD_BYTES) + message, words[_HEAD]
    if head + len(frame) - words[_TAIL] > len(ring):
        return False
    start = head % len(ring)
    room = len(ring) - start
    if len(frame) <= room:
        ring[start : start + len(frame)] = frame
    else:
        ring[start:], ring[: len(frame) - room] = frame[:room], frame[room:]
    words[_HEAD] = head + len(frame)
    return True


class Sender:
    """The engine's end of the queue."""

    __slots__ = ("_pipe", "is_open", "receiver_fds", "ring", "words")

    def __init__(self, size: int) -> None:
        memory = _memory(size)
        self.words, self.ring = _open(memory)
        lifeline, self._pipe = os.pipe()
        self.receiver_fds = memory, lifeline
        self.is_open = True

    @property
    def is_empty(self) -> bool:
        return self.words[_TAIL] == self.words[_HEAD]

    def put(self, message: bytes) -> bool:
        # The extension's readers take no lock, so with them all puts are its own.
        return self.is_open and native.choose(put_message)(self.words, self.ring, message)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            for fd in self._pipe, *self.receiver_fds:
                os.close(fd)


class Receiver:
    """The writer's end of the queue."""

    def __init__(self, memory: int, lifeline: int) -> None:
        self._words, self._ring = _open(memory)
        self._lifeline = select.poll()
        self._lifeline.register(lifeline, select.POLLIN)
        self.has_ended = False

    def take(self, pause_milliseconds: int) -> Iterator[bytes]:
        """Give what was put before the pause: on ARM a new head may be seen sooner than the bytes that it covers."""
        head = self._words[_HEAD]
        if self._lifeline.poll(pause_milliseconds):
            self.has_ended, head = True, self._words[_HEAD]
        while (tail := self._words[_TAIL]) < head:
            message = self._read(tail + _WORD_BYTES, int.from_bytes(self._read(tail, _WORD_BYTES)))
            self._words[_TAIL] = tail + _WORD_BYTES + len(message)
            yield message

    def _read(self, position: int, length: int) -> bytes:
        start = position % len(self._ring)
        first = bytes(self._ring[start : start + length])
        return first + self._ring[: length - len(first)]
