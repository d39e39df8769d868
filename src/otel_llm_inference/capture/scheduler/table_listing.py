"""Finds the changes to block tables, and records whole tables, at a bounded cost.

A table that is too long for one record is given by its size, which is all that a request's block count needs. If the
reporter must also learn which blocks are shared, their ids follow, a slice in each later call.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress, repeat
from operator import getitem, is_not, ne, or_
from typing import Any

from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder
from otel_llm_inference.journal.events import BlocksChanged, BlockTable
from otel_llm_inference.native import choose

MAX_SLICE_IDS = 1024  # in a snapshot or a slice, which are work that the engine does not do itself
MAX_CHANGE_IDS = 65536  # in the record of tables that the engine has just changed
MAX_END_IDS = 8  # that are compared at the end of a table, before the engine is asked again which have settled

Table = Sequence[Sequence[Any]]  # the engine's own blocks of one request, for each group of layers
_Copy = tuple[list[int] | None, slice, list[int]]  # a table, its end, and the blocks that were there
_NO_COPY: _Copy = None, slice(0), []
Gains = dict[Any, list[int] | None]  # the blocks that a table has gained at its end, or None for any other change


def _lengths(table: Table) -> list[int]:
    return [*map(len, table)]


class TableLister:
    """`table_of` must not copy a table. `sizes_of` counts each group's distinct blocks, without any null block.

    If `table_of` is a method of this object's owner, the owner is not freed until the garbage collector runs.
    """

    def __init__(
        self,
        recorder: SchedulerRecorder,
        table_of: Callable[[str], Table],
        ids_of: Callable[[Sequence[Any]], list[int]] = list,
        sizes_of: Callable[[Table], list[int]] = _lengths,
    ) -> None:
        self._recorder, self._table_of, self._ids_of, self._sizes_of = recorder, table_of, ids_of, sizes_of
        self.has_given_sizes = False

    def changed(self, requests: Iterable[str]) -> tuple[dict[str, BlockTable], dict[str, list[int]]]:
        """Return the `tables` and the `sizes` of a `BlocksChanged`."""
        tables, sizes = self._whole(requests, MAX_CHANGE_IDS)
        self._recorder.owe_tables(sizes)
        return tables, sizes

    def snapshot(self, holders: Iterable[str], on_host: Mapping[str, int] | None = None) -> BlocksChanged:
        tables, sizes = self._whole(holders, MAX_SLICE_IDS)
        return BlocksChanged(self._recorder.engine, tables=tables, on_host=on_host or {}, sizes=sizes)

    def list_slice(self) -> None:
        """Call it in each step, once all changes to the tables have been recorded."""
        if not (owed := self._recorder.owed_tables):
            return
        listed: dict[str, BlockTable] = {}
        room = MAX_SLICE_IDS
        while owed and room > 0:
            request, (group, start) = owed.popitem()
            if group >= len(table := self._table_of(request)):
                continue
            ids = self._ids_of(table[group][start : start + room])
            before = listed.get(request) or [()] * len(table)
            listed[request] = [*before[:group], ids, *before[group + 1 :]]
            room, end = room - len(ids), start + len(ids)
            owed[request] = (group, end) if end < len(table[group]) else (group + 1, 0)
        self._recorder.blocks(BlocksChanged(self._recorder.engine, listed=listed))

    def _whole(self, requests: Iterable[str], room: int) -> tuple[dict[str, BlockTable], dict[str, list[int]]]:
        tables: dict[str, BlockTable] = {}
        sizes: dict[str, list[int]] = {}
        for request in requests:
            table = self._table_of(request)
            if (length := sum(map(len, table))) <= room:
                room -= length
                tables[request] = [*map(self._ids_of, table)]
            else:
                sizes[request], self.has_given_sizes = self._sizes_of(table), True
        return tables, sizes


def changed_tables(tables: dict[Any, list[int]], copies: dict[Any, _Copy]) -> list[Any]:
    """The keys of the tables that have gone, and then of those that differ from their copies."""
    changed = [*(copies.keys() - tables.keys())]
    if tables:  # these run in C, with no Python for a table that has not changed
        copied, spans, ends = zip(*map(copies.get, tables, repeat(_NO_COPY)), strict=True)
        are_new, differ = map(is_not, tables.values(), copied), map(ne, map(getitem, tables.values(), spans), ends)
        changed += compress(tables, map(or_, are_new, differ))
    return changed


_changed_tables = choose(changed_tables)


class TableChanges:
    """The changes to the block tables of an engine that does not report them.

    Only the end of each table is compared with a copy, so a step's cost does not grow with the blocks held.
    """

    def __init__(self) -> None:
        self.tables: dict[Any, list[int]] = {}  # the engine's own lists
        self._copies: dict[Any, _Copy] = {}

    def find(self, tables: dict[Any, list[int]], settled: Callable[[Any, int], int]) -> Gains:
        """`settled(key, start)` says how many of a table's first blocks the engine will not exchange in place.

        That is known to be at least `start`.
        """
        gains: Gains = {}
        for key in _changed_tables(tables, self._copies):
            gains[key], start = None, 0
            if (table := tables.get(key)) is None:
                del self.tables[key], self._copies[key]
                continue
            copied, span, before = self._copies.get(key, _NO_COPY)
            if table is copied:
                start, end = span.start, table[span]
                if end[: len(before)] == before:
                    gains[key] = end[len(before) :]
                    if len(end) <= MAX_END_IDS:
                        self._copies[key] = table, span, end
                        continue
            # One settled block is compared too, so that a table which shrinks is noticed.
            start = max(0, min(settled(key, start), len(table)) - 1)
            self.tables[key], self._copies[key] = table, (table, slice(start, None), table[start:])
        return gains
