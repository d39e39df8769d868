"""Reads a journal with no lock and no write: its end, which a black box keeps as a smaller journal, or what is new."""

import os
import struct
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from otel_llm_inference.journal import events, layout, records, version_1
from otel_llm_inference.journal.records import Record
from otel_llm_inference.journal.storage import File, read_ring

_HEADER = struct.Struct(f"<{layout.HEADER_WORDS}Q")


class Tail(NamedTuple):
    """The last records of one process's journal."""

    pid: int
    epoch: int  # add it to a record's time for the wall clock
    records: list[Record]


def header(data: bytes) -> tuple[int, ...]:
    words = _HEADER.unpack_from(data) if len(data) >= _HEADER.size else ()
    layout.check_header(words, oldest=1)
    return words


def _extent(words: tuple[int, ...], wanted: int | None = None) -> tuple[int, int, int]:
    """The ring's size, and the positions between which the stream's end lies."""
    size, head = words[layout.RING_BYTES_WORD], words[layout.RING_HEAD_WORD]
    if not 0 < size < 1 << 40:
        raise ValueError("its header is damaged")
    if wanted is None:  # two intervals, so that the last steps have a whole snapshot before them
        wanted = 2 * (layout.SNAPSHOT_EVERY_BYTES + words[layout.LARGEST_SNAPSHOT_WORD])
    return size, max(0, head - min(size, wanted, layout.MAX_TAIL_BYTES)), head


def ring_bytes(file: BinaryIO, words: tuple[int, ...], wanted: int | None = None) -> tuple[int, bytes]:
    """The position and bytes of the stream's end. A file that was cut short gives what it still has."""
    size, position, head = _extent(words, wanted)

    def read_at(offset: int, length: int) -> bytes:
        file.seek(offset)
        return file.read(length).ljust(length, b"\0")

    return position, read_ring(read_at, size, position, head)


def _emptied(hashed: bytes) -> bytes:
    """A `BlocksHashed` that ends with an empty list in place of its digests."""
    fields = msgspec.json.decode(hashed, type=list[msgspec.Raw])
    return b"[%b,[]]" % b",".join(map(bytes, fields[: 1 + events.BlocksHashed.__struct_fields__.index("digests")]))


def _without_digests(data: bytes, position: int) -> bytes:
    """Every record keeps its place and length. What is no whole record may hold digests too, and is left out."""
    kept, tag = bytearray(len(data)), events.BlocksHashed.__struct_config__.tag
    for at, sequence, time, payload in layout.whole_records(data, position):
        if f"[{tag},".encode() in payload:
            raw = map(bytes, msgspec.json.decode(payload, type=list[msgspec.Raw]))
            emptied = [_emptied(each) if each.startswith(f"[{tag},".encode()) else each for each in raw]
            payload = (b"[%b]" % b",".join(emptied)).ljust(len(payload))
        record = layout.frame(payload, sequence, time, position + at)
        kept[at : at + len(record)] = record
    return bytes(kept)


def cut(file: File) -> bytes:
    front = bytearray(file.read(0, layout.RING_OFFSET))
    size, position, head = _extent(header(bytes(front)))
    data = read_ring(file.read, size, position, head)
    data, size = _without_digests(data, position), max(1, len(data))
    struct.pack_into("<Q", front, layout.RING_BYTES_WORD * 8, size)
    room = size - position % size
    return bytes(front) + data[room:] + data[:room]


def read(file: BinaryIO) -> Tail:
    front = file.read(layout.RING_OFFSET)
    words = header(front)
    position, data = ring_bytes(file, words)
    pid, decode = words[layout.PID_WORD], version_1.Decoder() if words[layout.VERSION_WORD] == 1 else records.decode
    lasting = list(chain.from_iterable(records.batches(front[layout.HEADER_BYTES :], 0, pid, decode)))
    if rest := list(chain.from_iterable(records.batches(data, position, pid, decode))):
        records.mark_gaps(rest, 1)
    return Tail(pid, words[layout.EPOCH_WORD], lasting + rest)


class PassiveReader:
    """A reader that follows a journal without writing to it, so that neither its engine nor its reporter can tell."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lasting = self._ring = 0  # how far each has been read
        self._next_sequence = 1

    def read_new(self) -> list[Record]:
        """The first call gives all that the ring still has."""
        lasting, batches = self.read_undecoded()
        return lasting + self.decoded(batches)

    def read_undecoded(self) -> tuple[list[Record], list[bytes]]:
        """The new lasting records, and the ring's in batches for `decoded`."""
        with open(os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            words = header(file.read(layout.HEADER_BYTES))
            layout.check_header(words)
            pid, start, self._lasting = words[layout.PID_WORD], self._lasting, words[layout.LASTING_HEAD_WORD]
            file.seek(layout.HEADER_BYTES + start)
            lasting = file.read(min(self._lasting - start, layout.LASTING_BYTES))
            position, data = ring_bytes(file, words, words[layout.RING_HEAD_WORD] - self._ring)
            self._ring = words[layout.RING_HEAD_WORD]
        batches = [*records.unframed_batches(data, position, pid)]
        return [*chain.from_iterable(records.batches(lasting, start, pid))], batches

    def decoded(self, batches: Iterable[bytes]) -> list[Record]:
        """Batches that were left out before these count as a gap."""
        if found := [*chain.from_iterable(map(records.decode, batches))]:
            _, self._next_sequence = records.mark_gaps(found, self._next_sequence)
        return found
