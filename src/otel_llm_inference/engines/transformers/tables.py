"""Reports a paged cache: both pools, and each request's blocks in them.

Full-attention and sliding-window layers have a block table each, and their blocks differ in size if
their numbers of layers do. Everything is counted in the largest size that divides them all.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import repeat, takewhile
from operator import attrgetter, mul, sub
from typing import Any

from otel_llm_inference.capture.scheduler.table_listing import Gains, Table, TableChanges, TableLister
from otel_llm_inference.engines.transformers.lanes import Lane
from otel_llm_inference.journal.events import BlockPool, BlocksChanged

_offset = attrgetter("position_offset")


def block_bytes(cache: Any) -> int:
    return math.gcd(*(each.bytes_per_block for each in cache.cache_allocators.values()))


class _Group:
    """The block tables of one group of layers."""

    def __init__(self, allocator: Any, unit: int) -> None:
        self.allocator = allocator
        self.weight: int = allocator.bytes_per_block // unit
        self.changes = TableChanges()

    def settled(self, request: Any, start: int) -> int:
        """A block that fills up is hashed, and may then be exchanged for an equal cached one."""
        table = self.allocator.block_table[request]
        if not self.allocator.use_block_sharing:
            return len(table)
        return start + len([*takewhile(self.allocator.ledger.block_to_hash.__contains__, table[start:])])

    def empty_blocks(self, states: Mapping[Any, Any]) -> float:
        """The unused slots, in blocks. Only full blocks are shared, so none counts twice."""
        tables, page = self.allocator.block_table, self.allocator.tokens_per_page
        requests = list(tables.keys() & states.keys())
        slots = map(mul, map(len, map(tables.__getitem__, requests)), repeat(page))
        window = getattr(self.allocator, "sliding_window", math.inf)
        used = map(min, map(_offset, map(states.__getitem__, requests)), repeat(window))
        return float(sum(map(sub, slots, used)) * self.weight / page)


def _table(groups: Mapping[str, _Group], keys: Mapping[str, Any], request: str) -> Table:
    return [group.changes.tables.get(keys.get(request, request), ()) for group in groups.values()]


class Tables:
    """The pools and block tables of one paged cache."""

    def __init__(self, processor: Any, lane: Lane) -> None:
        self._lane = lane
        self._cache, self._offloader = processor.cache, processor.offloading_manager
        self._scheduler = processor.scheduler
        unit = block_bytes(self._cache)
        self._groups = {name: _Group(each, unit) for name, each in self._cache.cache_allocators.items()}
        self._sector: int = self._cache.bytes_per_sector // unit
        self._on_host: dict[str, int] = {}
        self._changed_on_host: set[str] = set()
        self._keys: dict[str, Any] = {}  # the engine's own for each holder, which need not be a string
        self._lister = TableLister(lane.recorder, partial(_table, self._groups, self._keys))
        pools = [BlockPool(weight=group.weight) for group in self._groups.values()]
        lane.recorder.describe_tables(pools, list(range(len(pools))))

    def _count(self, blocks: Mapping[str, list[int]]) -> int:
        return sum(len(each) * self._groups[name].weight for name, each in blocks.items())

    def held_before(self, victims: Mapping[Any, Mapping[str, list[int]]]) -> dict[str, int]:
        """Everyone's device blocks just before a preemption, whose victims have already lost theirs."""
        held = Counter({str(request): self._count(blocks) for request, blocks in victims.items()})
        for group in self._groups.values():
            held.update({str(id): len(blocks) * group.weight for id, blocks in group.allocator.block_table.items()})
        return held

    def swapped_out(self, request: Any) -> None:
        blocks = self._on_host[str(request)] = self._count(self._offloader._request_id_to_cpu_blocks[request])
        self._lane.to_host += blocks
        self._changed_on_host.add(str(request))

    def left_host(self, request: str, is_restored: bool) -> None:
        if blocks := self._on_host.pop(request, 0):
            self._lane.to_device += blocks * is_restored
            self._changed_on_host.add(request)

    def snapshot(self) -> BlocksChanged:
        return self._lister.snapshot(self._keys, dict(self._on_host))

    def report(self) -> None:
        recorder, gains, cached = self._lane.recorder, [], 0
        for group in self._groups.values():
            gains.append(group.changes.find(group.allocator.block_table, group.settled))
            cached += len(group.allocator.ledger.cached_blocks) * group.weight
        if any(gains) or self._changed_on_host:
            recorder.blocks(self._change(gains))
        if recorder.owed_tables:  # an ordinary step is spared the call
            self._lister.list_slice()
        used, free, reserved = self._pool(self._cache.pool)
        recorder.pool("device", used - cached, cached, free, reserved)
        recorder.fill(used > cached, self._empty_blocks)
        if self._offloader._cpu_pool is not None:
            used, free, reserved = self._pool(self._offloader._cpu_pool)
            recorder.pool("host", used, 0, free, reserved)
            recorder.moved(self._lane.to_host, self._lane.to_device)

    def _change(self, gains: list[Gains]) -> BlocksChanged:
        grown: dict[str, list[Sequence[int]]] = {}
        replaced: dict[str, Any] = {}
        for at, each in enumerate(gains):
            for key, blocks in each.items():
                if blocks is None:
                    replaced[str(key)] = key
                else:
                    grown.setdefault(str(key), [()] * len(gains))[at] = blocks
        for id, key in replaced.items():
            grown.pop(id, None)
            self._keys.pop(id, None)
            for group in self._groups.values():
                if key in group.changes.tables:
                    self._keys[id] = key
        change = BlocksChanged(self._lane.key, grown)
        if replaced:
            change.tables, change.sizes = self._lister.changed(replaced)
        if self._changed_on_host:
            change.on_host = {id: self._on_host.get(id, 0) for id in self._changed_on_host}
            self._changed_on_host.clear()
        return change

    def _empty_blocks(self) -> float:
        return sum(group.empty_blocks(self._scheduler.active_requests) for group in self._groups.values())

    def _pool(self, pool: Any) -> tuple[int, int, int]:
        """Used, free and reserved blocks. A pool lends sectors to the groups, which cut them into blocks."""
        free = pool.num_free_sectors * self._sector
        for group in self._groups.values():
            free += pool.count_free_blocks(group.allocator.index) * group.weight
        return pool.num_sectors * self._sector - free, free, pool.num_reserved_sectors * self._sector
