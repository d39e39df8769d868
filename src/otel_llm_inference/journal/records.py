"""Turns a journal's bytes back into records of events."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Union

import msgspec

from otel_llm_inference import native
from otel_llm_inference.journal import layout
from otel_llm_inference.journal.events import Event, LastingEvent

RECORDS_AT_ONCE = 64  # few enough to stay in the processor's cache until they are folded
KINDS = frozenset({*Event.__subclasses__(), *LastingEvent.__subclasses__()} - {LastingEvent})
if TYPE_CHECKING:
    _AnyEvent = Event
else:
    _AnyEvent = Union[tuple(KINDS)]  # noqa: UP007


class Unreadable(Event):
    """Stands for an event with an unknown tag, or with a field of the wrong type."""

    cause: str


class Record(msgspec.Struct, array_like=True, gc=False):
    """The events that a process wrote at one time."""

    time: int
    sequence: int  # of its first event. Lasting events are not numbered
    events: Sequence[_AnyEvent]
    pid: int = 0
    missing: int = 0  # events just before it that were overwritten or damaged
    lost: int = 0  # of those, the ones that no earlier reporter has read


_all_at_once = msgspec.json.Decoder(list[Record]).decode
_one = msgspec.json.Decoder(_AnyEvent).decode
_events = attrgetter("events")


def decode(unframed: bytes) -> list[Record]:
    try:
        return _all_at_once(unframed)
    except msgspec.ValidationError:
        undecoded = msgspec.json.decode(unframed, type=list[tuple[int, int, list[msgspec.Raw], int]])
        return [Record(time, number, list(map(_decode_one, events)), pid) for time, number, events, pid in undecoded]


def batches(
    data: bytes, position: int, pid: int, decode: Callable[[bytes], list[Record]] = decode
) -> Iterator[list[Record]]:
    return filter(None, map(decode, unframed_batches(data, position, pid)))


def unframed_batches(data: bytes, position: int, pid: int) -> Iterator[bytes]:
    at = 0
    while at < len(data):
        unframed, at = native.choose(layout.unframe)(data, position, at, RECORDS_AT_ONCE, pid)
        yield unframed


def mark_gaps(records: list[Record], expected: int) -> tuple[list[Record], int]:
    """Return those that follow a gap, and the sequence number that is expected after the last."""
    end, after_gaps = records[-1].sequence + len(records[-1].events), []
    for record in records if end - expected != sum(map(len, map(_events, records))) else ():
        record.missing, expected = record.sequence - expected, record.sequence + len(record.events)
        after_gaps += [record] if record.missing else []
    return after_gaps, end


def _decode_one(text: msgspec.Raw) -> Event:
    try:
        return _one(text)
    except msgspec.ValidationError as error:
        return Unreadable(str(error))
