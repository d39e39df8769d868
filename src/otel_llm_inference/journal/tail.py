"""The end of a journal, as a smaller journal: what a black box keeps, and reads with no writer or lock."""

import struct
from typing import BinaryIO, NamedTuple

from otel_llm_inference.journal import layout
from otel_llm_inference.journal.layout import Record

_HEADER = struct.Struct(f"<{layout.HEADER_WORDS}Q")


class Tail(NamedTuple):
    pid: int
    epoch: int  # add it to a record's time for the wall clock
    records: list[Record]


def _header(data: bytes) -> tuple[int, ...]:
    words = _HEADER.unpack_from(data) if len(data) >= _HEADER.size else ()
    layout.check_header(words)
    return words


def _ring_bytes(file: BinaryIO, words: tuple[int, ...]) -> tuple[int, bytes]:
    """The position and bytes of the stream's end. A file that was cut short gives what it still has."""
    size, head = words[layout.RING_BYTES_WORD], words[layout.RING_HEAD_WORD]
    if not 0 < size < 1 << 40:
        raise ValueError("its header is damaged")
    position = max(0, head - min(size, layout.TAIL_BYTES))
    before_wrap = min(head - position, size - position % size)
    data = b""
    for offset, length in (position % size, before_wrap), (0, head - position - before_wrap):
        file.seek(layout.RING_OFFSET + offset)
        data += file.read(length).ljust(length, b"\0")
    return position, data


def cut(file: BinaryIO) -> bytes:
    front = bytearray(file.read(layout.RING_OFFSET).ljust(layout.RING_OFFSET, b"\0"))
    position, data = _ring_bytes(file, _header(bytes(front)))
    struct.pack_into("<Q", front, layout.RING_BYTES_WORD * 8, layout.TAIL_BYTES)
    ring, room = data.ljust(layout.TAIL_BYTES, b"\0"), layout.TAIL_BYTES - position % layout.TAIL_BYTES
    return bytes(front) + ring[room:] + ring[:room]


def read(file: BinaryIO) -> Tail:
    front = file.read(layout.RING_OFFSET)
    words = _header(front)
    position, data = _ring_bytes(file, words)
    records = [*layout.scan(front[layout.HEADER_BYTES :], 0), *layout.scan(data, position)]
    return Tail(words[layout.PID_WORD], words[layout.EPOCH_WORD], records)
