"""The journal file: a header, an area for lasting facts, and a ring for the rest.

A record is MARK, an Adler-32, the payload's length, a sequence number, a monotonic time and the payload:
JSON in UTF-8, `[fact name, fields...]` or a list of such. Facts are numbered, and a record has its first's number.
The checksum is seeded with the record's position in the endless stream, so bytes left from an earlier lap of the
ring never pass as a record. Integers are little-endian.
"""

import json
import operator
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from otel_llm_inference.journal.events import Event, LastingEvent

MAGIC = int.from_bytes(b"LLMJRNL\0", "little")
VERSION = 1
SUFFIX = ".journal"

# The header is an array of 64-bit words, each of which is written in one store.
MAGIC_WORD, VERSION_WORD, PID_WORD, CLOSED_WORD, GAPS_WORD, LASTING_HEAD_WORD, RING_HEAD_WORD = range(7)
RING_BYTES_WORD, EPOCH_WORD, READ_SEQUENCE_WORD = range(7, 10)
STACKS_ASKED_WORD, STACKS_GIVEN_WORD, TAKES_SIGNAL_WORD = range(10, 13)
HEADER_WORDS = 13
HEADER_BYTES = 4096
LASTING_BYTES = 124 * 1024
RING_OFFSET = HEADER_BYTES + LASTING_BYTES
TAIL_BYTES = 1 << 20  # a black box keeps this much of the ring

_MARK = b"\xfa\xc7"
_FRONT = struct.Struct("<2sI")
_STAMP = struct.Struct("<IQQ")
_FACT_TYPES = {kind.__name__: kind for base in (Event, LastingEvent) for kind in base.__subclasses__()}
encode = msgspec.json.Encoder().encode


class Record(NamedTuple):
    """One fact. Those that were written together have the same time."""

    time: int
    sequence: int
    fact: Event


def check_header(words: Sequence[int]) -> None:
    if len(words) < HEADER_WORDS or words[MAGIC_WORD] != MAGIC:
        raise ValueError("it is not a journal")
    if (version := words[VERSION_WORD]) != VERSION:
        raise ValueError(f"it has journal version {version}, and this release reads version {VERSION}")


def encode_leniently(name: str, fields: Iterable[object]) -> bytes:
    """For what `encode` refuses: numpy's numbers, a subclass of str, or half of a surrogate pair."""
    return json.dumps([name, *fields], separators=(",", ":"), default=operator.index).encode()


def frame(payload: bytes, sequence: int, time: int, position: int) -> bytes:
    body = _STAMP.pack(len(payload), sequence, time) + payload
    # A CRC's tables would have to be fetched from memory for each record.
    return _FRONT.pack(_MARK, zlib.adler32(body, position & 0xFFFFFFFF)) + body


def scan(data: bytes, position: int) -> Iterator[Record]:
    """Yield the whole records in `data`, which starts at `position` in the stream, and skip anything else."""
    at = data.find(_MARK)
    while 0 <= at <= len(data) - _FRONT.size - _STAMP.size:
        body = at + _FRONT.size
        length, sequence, time = _STAMP.unpack_from(data, body)
        end = body + _STAMP.size + length
        checksum = _FRONT.unpack_from(data, at)[1]
        if end > len(data) or zlib.adler32(data[body:end], (position + at) & 0xFFFFFFFF) != checksum:
            at = data.find(_MARK, at + 1)
            continue
        told = json.loads(data[body + _STAMP.size : end])
        for number, (name, *values) in enumerate(told if isinstance(told[0], list) else [told], sequence):
            if kind := _FACT_TYPES.get(name):  # a later release may have more facts, and more fields
                yield Record(time, number, kind(*values[: len(kind.__struct_fields__)]))
        at = data.find(_MARK, end)
