"""What a store's files hold, and how it is packed. Times are nanoseconds since the epoch."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

MAX_UNPACKED_BYTES = 256 << 20

_Scalar = str | bool | int | float | None
Value = _Scalar | tuple[_Scalar, ...]
Labels = tuple[tuple[str, _Scalar], ...]
_T = TypeVar("_T")


class Damaged(Exception):
    """The error for a file, or a part of one, that cannot be read."""


class StoredSpan(Struct, array_like=True, gc=False):
    """A span. Its ids are in hex."""

    name: str
    trace_id: str
    span_id: str
    parent_id: str
    start: int
    end: int
    shape: int  # which of its batch's lists of keys these values have
    values: tuple[Value, ...]
    error: str | None = None
    links: tuple[tuple[str, str], ...] = ()


class Spans(Struct, array_like=True):
    """A batch of spans. Most have the same keys, which would otherwise be most of their bytes."""

    shapes: list[tuple[str, ...]]
    spans: list[StoredSpan]

    def attributes(self, span: StoredSpan) -> Iterable[tuple[str, Value]]:
        return zip(self.shapes[span.shape] if 0 <= span.shape < len(self.shapes) else (), span.values, strict=False)


class Series(Struct, array_like=True, gc=False):
    """One series of a metric. A counter or a histogram has all that its reporter has counted so far."""

    metric: str
    labels: Labels
    value: int | float  # a histogram's sum
    buckets: dict[int, int] = {}  # the counts that are not 0
    extremes: tuple[float, float] | None = None  # of a histogram's samples since the chunk before


class Preamble(Struct):
    """What each file repeats of a reporter, so that it can be read when the files before it have gone."""

    launch: str
    schema_version: int
    resource: dict[str, Value]
    bounds: dict[str, tuple[float, ...]]  # of each histogram's buckets
    descriptions: Spans  # of its engines: their settings, pools, graphs, stalls and newest cost models
    inherited: Spans | None = None  # those of the launch's first reporter, if this one replaced it

    @property
    def batches(self) -> list[Spans]:
        return [self.inherited, self.descriptions] if self.inherited else [self.descriptions]


class Chunk(Struct, array_like=True):
    """What a reporter saw in about two seconds. Its metrics count just the requests in it and in earlier ones."""

    reporter: str
    number: int  # from 0, for each reporter
    since: int
    until: int
    clock_step: int  # how much of these times is steps of the wall clock
    is_last: bool  # nothing is missing after it
    request_count: int
    names: bytes  # the index: a checksum of each id, response id and trace id
    requests: bytes  # packed `Spans`
    incidents: bytes  # all other spans. Empty if the chunk is only here as the baseline of the next one's metrics
    metrics: bytes  # a packed list of `Series`


def checksum(name: str) -> bytes:
    return zlib.crc32(name.encode(errors="backslashreplace")).to_bytes(4)


def index_of(names: Iterable[str]) -> bytes:
    return b"".join(map(checksum, names))


def pack(value: Spans | Sequence[Series] | Preamble) -> bytes:
    try:
        plain = msgspec.msgpack.encode(value)
    except (UnicodeEncodeError, OverflowError):  # an outsider's id or number must not cost the others theirs
        plain = msgspec.msgpack.encode(_encodable(msgspec.to_builtins(value)))
    return zlib.compress(plain, 1)


def _encodable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_encodable(key): _encodable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_encodable, value)]
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return str(value) if isinstance(value, int) and abs(value) >= 1 << 63 else value


def unpack(packed: bytes, kind: type[_T]) -> _T:
    try:
        stream = zlib.decompressobj()
        plain = stream.decompress(packed, MAX_UNPACKED_BYTES)
        if not stream.eof:  # only its end has the checksum
            raise Damaged("a part is cut short, or too large")
        return msgspec.msgpack.decode(plain, type=kind)
    except (zlib.error, msgspec.MsgspecError, TypeError) as error:
        raise Damaged(f"a part is damaged ({error!s:.100})") from None
