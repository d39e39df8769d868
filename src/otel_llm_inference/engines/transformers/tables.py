"""Reports a paged cache: both pools, and each request's blocks in them.

Full-attention and sliding-window layers have a block table each, and their blocks differ in size if
their numbers of layers do. Everything is counted in the largest size that divides them all.
"""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import compress, repeat
from operator import attrgetter, mul, ne, sub
from typing import Any

from otel_llm_inference.capture.fill import Fill
from otel_llm_inference.capture.ledger import BlockLedger
from otel_llm_inference.engines.transformers.lanes import Lane

_offset = attrgetter("position_offset")


def block_bytes(cache: Any) -> int:
    return math.gcd(*(each.bytes_per_block for each in cache.cache_allocators.values()))


class _Group:
    def __init__(self, allocator: Any, unit: int) -> None:
        self.allocator = allocator
        self.weight: int = allocator.bytes_per_block // unit
        self.ledger = BlockLedger()
        self._seen: dict[Any, list[int]] = {}

    def refresh(self) -> None:
        """Compare with copies: a block that fills up is exchanged in place for an equal one that is cached."""
        tables, seen = self.allocator.block_table, self._seen
        if tables == seen:
            return
        for request in seen.keys() - tables.keys():
            del seen[request]
            self.ledger.release(str(request))
        for request in list(compress(tables, map(ne, tables.values(), map(seen.get, tables)))):
            seen[request] = tables[request].copy()
            self.ledger.restate(str(request), set(tables[request]))
        self.ledger.changed_blocks.clear()

    def empty_blocks(self, states: Mapping[Any, Any]) -> float:
        """The unused slots, in blocks. Only full blocks are shared, so none counts twice."""
        tables, page = self.allocator.block_table, self.allocator.tokens_per_page
        requests = list(tables.keys() & states.keys())
        slots = map(mul, map(len, map(tables.__getitem__, requests)), repeat(page))
        window = getattr(self.allocator, "sliding_window", math.inf)
        used = map(min, map(_offset, map(states.__getitem__, requests)), repeat(window))
        return float(sum(map(sub, slots, used)) * self.weight / page)


class Tables:
    def __init__(self, processor: Any, lane: Lane) -> None:
        self._lane = lane
        self._cache, self._offloader = processor.cache, processor.offloading_manager
        self._scheduler = processor.scheduler
        unit = block_bytes(self._cache)
        self._groups = {name: _Group(each, unit) for name, each in self._cache.cache_allocators.items()}
        self._sector: int = self._cache.bytes_per_sector // unit
        self._on_host: dict[str, int] = {}
        self._changed: set[str] = set()
        self._fill = Fill()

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
        self._changed.add(str(request))

    def left_host(self, request: str, is_restored: bool) -> None:
        if blocks := self._on_host.pop(request, 0):
            self._lane.to_device += blocks * is_restored
            self._changed.add(request)

    def restate_all(self) -> None:
        self._changed.update(self._on_host, *(group.ledger.held for group in self._groups.values()))

    def report(self) -> None:
        probe, groups = self._lane.probe, self._groups.values()
        for group in groups:
            group.refresh()
            self._changed |= group.ledger.changed_requests
            group.ledger.changed_requests.clear()
        if self._changed:
            probe.holdings({request: self._holding(request) for request in self._changed})
            self._changed.clear()
        cached = sum(len(group.allocator.ledger.cached_blocks) * group.weight for group in groups)
        used, free, reserved = self._pool(self._cache.pool)
        active = used - cached
        fill = self._fill.read(bool(active), lambda: 1 - self._empty_blocks() / active)
        probe.pool("device", active, cached, free, reserved, fill)
        if self._offloader._cpu_pool is not None:
            used, free, reserved = self._pool(self._offloader._cpu_pool)
            probe.pool("host", used, 0, free, reserved)
            probe.moved(self._lane.to_host, self._lane.to_device)

    def _empty_blocks(self) -> float:
        return sum(group.empty_blocks(self._scheduler.active_requests) for group in self._groups.values())

    def _holding(self, request: str) -> tuple[int, int, int]:
        device = shared = 0
        for group in self._groups.values():
            own, with_others = group.ledger.counts(request)
            device, shared = device + own * group.weight, shared + with_others * group.weight
        return device, shared, self._on_host.get(request, 0)

    def _pool(self, pool: Any) -> tuple[int, int, int]:
        """Used, free and reserved blocks. A pool lends sectors to the groups, which cut them into blocks."""
        loose = sum(pool.count_free_blocks(group.allocator.index) * group.weight for group in self._groups.values())
        free = pool.num_free_sectors * self._sector + loose
        return pool.num_sectors * self._sector - free, free, pool.num_reserved_sectors * self._sector
