"""Merges the journals of a launch's processes into one stream, in order of time."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter
from typing import Protocol

from otel_llm_inference.journal.records import Record

_time = attrgetter("time")


class Source(Protocol):
    """One journal's records, which it may give a few at a time."""

    def take(self, until: int) -> tuple[list[Record], int]:
        """Its oldest records, and the time up to which they are all that it has: `until`, or less."""


class Backlog:
    """A source whose records have been read already."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.records = sorted(records, key=_time)

    def add(self, records: Iterable[Record]) -> None:
        self.records = sorted([*self.records, *records], key=_time)

    def take(self, until: int) -> tuple[list[Record], int]:
        count = bisect_right(self.records, until, key=_time)
        taken = self.records[:count]
        del self.records[:count]
        return taken, until


def slices(sources: Collection[Source], until: int) -> Iterator[tuple[list[Record], int]]:
    """All records up to `until`. Each slice is complete up to the time that comes with it."""
    waiting = Backlog()
    while True:
        reached, taken = until, []
        for source in sources:
            records, reached = source.take(reached)
            taken += records
        waiting.add(taken)
        yield waiting.take(reached)
        if reached == until:
            return
