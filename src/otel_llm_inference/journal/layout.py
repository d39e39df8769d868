"""The journal file: a header, an area for lasting events, and a ring for the rest.

A record is MARK, an Adler-32, the payload's length, a sequence number, a monotonic time and the payload: JSON in
UTF-8, a list of events, each `[tag, fields...]`. Events are numbered, and a record has its first's number. The
checksum is seeded with the record's position in the endless stream, so bytes left from an earlier lap of the ring
never pass as a record. Integers are little-endian. Version 1 differs only in its payloads.
"""

import struct
import zlib
from collections.abc import Iterator, Sequence

MAGIC = int.from_bytes(b"LLMJRNL\0", "little")
VERSION = 2
SUFFIX = ".journal"
ABSENT_SUFFIX = ".absent"  # of the empty file that a process leaves if it cannot have a journal

# The header is an array of 64-bit words.
MAGIC_WORD, VERSION_WORD, PID_WORD, CLOSED_WORD, GAPS_WORD, LASTING_HEAD_WORD, RING_HEAD_WORD = range(7)
RING_BYTES_WORD, EPOCH_WORD, READ_SEQUENCE_WORD = range(7, 10)
STACKS_ASKED_WORD, STACKS_GIVEN_WORD = range(10, 12)
LARGEST_SNAPSHOT_WORD, SAMPLE_UNTIL_WORD = range(13, 15)
GC_WORDS = range(15, 18)  # nanoseconds in long collections, by generation
DISMISSED_WORD = 18  # the reporter has stopped for good, and removes the journal on purpose
HEADER_WORDS = 14  # that every version has
HEADER_BYTES = 4096
LASTING_BYTES = 124 * 1024
RING_OFFSET = HEADER_BYTES + LASTING_BYTES
SNAPSHOT_EVERY_BYTES = 512 * 1024
MAX_TAIL_BYTES = 16 << 20  # of the ring, in a black box

_MARK = b"\xfa\xc7"
_FRONT = struct.Struct("<2sI")
_STAMP = struct.Struct("<IQQ")
_BOTH = struct.Struct("<2xIIQQ")


def check_header(words: Sequence[int], oldest: int = VERSION) -> None:
    if len(words) < HEADER_WORDS or words[MAGIC_WORD] != MAGIC:
        raise ValueError("it is not a journal")
    if not oldest <= (version := words[VERSION_WORD]) <= VERSION:
        raise ValueError(f"it has journal version {version}, and this release writes version {VERSION}")


def frame(payload: bytes, sequence: int, time: int, position: int) -> bytes:
    body = _STAMP.pack(len(payload), sequence, time) + payload
    # A CRC's tables would have to be fetched from memory for each record.
    return _FRONT.pack(_MARK, zlib.adler32(body, position & 0xFFFFFFFF)) + body


def whole_records(data: bytes, position: int, start: int = 0) -> Iterator[tuple[int, int, int, bytes]]:
    """Each one's offset, sequence number, time and payload. `data` lies at `position` in the stream."""
    at, size = data.find(_MARK, start), len(data)
    while 0 <= at <= size - _BOTH.size:
        checksum, length, sequence, time = _BOTH.unpack_from(data, at)
        end = at + _BOTH.size + length
        if end <= size and zlib.adler32(data[at + _FRONT.size : end], (position + at) & 0xFFFFFFFF) == checksum:
            yield at, sequence, time, data[end - length : end]
            at = data.find(_MARK, end)
        else:
            at = data.find(_MARK, at + 1)


def unframe(data: bytes, position: int, start: int, most: int, pid: int) -> tuple[bytes, int]:
    """The next whole records, and where to go on from.

    They come as one JSON list of `[time, sequence, payload, pid]`, to be decoded in one call.
    """
    found: list[bytes] = []
    for at, sequence, time, payload in whole_records(data, position, start):
        if len(found) == most:
            return b"[%b]" % b",".join(found), at
        found.append(b"[%d,%d,%b,%d]" % (time, sequence, payload, pid))
    return b"[%b]" % b",".join(found), len(data)
