"""Finds the changes to the block tables of an engine that does not report them."""

from collections.abc import Callable, Mapping
from itertools import compress, repeat
from operator import getitem, is_not, ne, or_
from typing import Any

_NOTHING = slice(0)
Gains = dict[Any, list[int] | None]  # the blocks that a table has gained at its end, or None for any other change


class TableChanges:
    """Only the end of each table is compared with a copy, so a step's cost does not grow with the blocks held."""

    def __init__(self) -> None:
        self.tables: dict[Any, list[int]] = {}  # the engine's own lists
        self._spans: dict[Any, slice] = {}
        self._ends: dict[Any, list[int]] = {}

    def find(self, tables: Mapping[Any, list[int]], settled: Callable[[Any, int], int]) -> Gains:
        """`settled(key, start)` says how many of a table's first blocks the engine will not exchange in place.

        That is known to be at least `start`.
        """
        gains: Gains = dict.fromkeys(self.tables.keys() - tables.keys())
        for key in gains:
            del self.tables[key], self._spans[key], self._ends[key]
        # These run in C, with no Python for a table that has not changed.
        are_new = map(is_not, tables.values(), map(self.tables.get, tables))
        ends = map(getitem, tables.values(), map(self._spans.get, tables, repeat(_NOTHING)))
        for key in list(compress(tables, map(or_, are_new, map(ne, ends, map(self._ends.get, tables))))):
            table, start, gains[key] = tables[key], 0, None
            if table is self.tables.get(key):
                start, before = self._spans[key].start, self._ends[key]
                if table[start : start + len(before)] == before:
                    gains[key] = table[start + len(before) :]
            # One settled block is compared too, so that a table which shrinks is noticed.
            start = max(0, min(settled(key, start), len(table)) - 1)
            self.tables[key], self._spans[key], self._ends[key] = table, slice(start, None), table[start:]
        return gains
