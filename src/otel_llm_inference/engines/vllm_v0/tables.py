"""One V0 block manager's tables and pools. It gives no changes, so its tables are compared with copies."""

from collections.abc import Mapping
from itertools import chain, compress, repeat
from operator import attrgetter, itemgetter, mul, ne, sub
from typing import Any

# These are behind properties, which would be a Python call for each sequence in each step.
_block_ids, _full_slots = attrgetter("_blocks._block_ids"), attrgetter("_num_full_slots")
_last = itemgetter(-1)

TableKey = int | str  # a sequence's id, or the request's for an encoder's table


class Tables:
    def __init__(self, manager: Any) -> None:
        self._manager = manager
        allocators = {device.name: each for device, each in manager.block_allocator._allocators.items()}
        self._allocators = {"device": allocators["GPU"], "host": allocators["CPU"]}
        self._limits = {"device": manager.num_total_gpu_blocks, "host": manager.num_total_cpu_blocks}
        self._device_ids: frozenset[int] = allocators["GPU"].all_block_ids
        self._seen: dict[TableKey, list[int]] = {}
        self._owners: dict[TableKey, str] = {}
        self.keys: dict[str, set[TableKey]] = {}  # by request
        self.changed: set[str] = set()

    def _tables(self) -> dict[TableKey, Any]:
        return {**self._manager.block_tables, **self._manager.cross_block_tables}

    def _null_ids(self) -> set[int]:
        """A sliding window takes one block from the pool, for good, to stand for those that it has left."""
        null = self._manager.block_allocator._null_block
        return set() if null is None else {null.block_id}

    def refresh(self, groups: Mapping[int, Any]) -> None:
        """A table can change at no change in length, on a copy-on-write or a cache hit."""
        tables, seen = self._tables(), self._seen
        for key in seen.keys() - tables.keys():
            del seen[key]
            self.changed.add(request := self._owners.pop(key))
            self.keys[request].remove(key)
            if not self.keys[request]:
                del self.keys[request]
        for key in list(compress(tables, map(ne, map(_block_ids, tables.values()), map(seen.get, tables)))):
            if key not in seen:
                self._owners[key] = key if isinstance(key, str) else groups[key].request_id
                self.keys.setdefault(self._owners[key], set()).add(key)
            seen[key] = _block_ids(tables[key]).copy()
            self.changed.add(self._owners[key])

    def blocks_of(self, request: str) -> tuple[list[int], list[int]]:
        """On the device and on the host, for all of its sequences."""
        blocks = set(chain.from_iterable(map(self._seen.__getitem__, self.keys.get(request, ())))) - self._null_ids()
        return [*(blocks & self._device_ids)], [*(blocks - self._device_ids)]

    def pool(self, tier: str) -> tuple[int, int, int, int]:
        """Active, cached, free and reserved blocks. On Gaudi the allocator is not given block 0."""
        allocator, limit = self._allocators[tier], self._limits[tier]
        reserved = limit - allocator.get_num_total_blocks() + (len(self._null_ids()) if tier == "device" else 0)
        unused = allocator.get_num_free_blocks()
        cached = allocator.evictor.num_blocks if hasattr(allocator, "evictor") else 0
        return limit - reserved - unused, cached, unused - cached, reserved

    def empty_blocks(self) -> float:
        """The unused slots of device blocks, in blocks. Sequences just forked still share their last block."""
        tables = list(filter(_block_ids, self._tables().values()))
        ids, size = list(map(_block_ids, tables)), self._manager.block_size
        slots = map(mul, map(len, ids), repeat(size))
        empty = dict(zip(map(_last, ids), map(sub, slots, map(_full_slots, tables)), strict=True))
        return float(sum(map(empty.__getitem__, self._device_ids.intersection(empty))) / size)
