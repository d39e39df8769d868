"""One V0 block manager's tables and pools."""

from collections.abc import Mapping
from itertools import chain, repeat
from operator import attrgetter, itemgetter, mul, sub
from typing import Any

from otel_llm_inference.capture.scheduler.table_listing import TableChanges

# These are behind properties, which would be a Python call for each sequence in each step.
_block_ids, _full_slots = attrgetter("_blocks._block_ids"), attrgetter("_num_full_slots")
_last = itemgetter(-1)

TableKey = int | str  # a sequence's id, or the request's for an encoder's table


class Tables:
    """The block tables and pools of one block manager."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        allocators = {device.name: each for device, each in manager.block_allocator._allocators.items()}
        self._allocators = {"device": allocators["GPU"], "host": allocators["CPU"]}
        self._limits = {"device": manager.num_total_gpu_blocks, "host": manager.num_total_cpu_blocks}
        self._device_ids: frozenset[int] = allocators["GPU"].all_block_ids
        self._changes = TableChanges()
        self._owners: dict[TableKey, str] = {}
        self.keys: dict[str, set[TableKey]] = {}  # by request
        self.held: dict[str, tuple[list[int], list[int]]] = {}  # by request, on the device and on the host
        self.changed: set[str] = set()  # until they are reported, like `grown`
        self.grown: dict[str, list[int]] = {}  # the new device blocks of requests that changed in no other way

    def _tables(self) -> dict[TableKey, Any]:
        return {**self._manager.block_tables, **self._manager.cross_block_tables}

    def _null_ids(self) -> set[int]:
        """A sliding window takes one block from the pool, for good, to stand for those that it has left."""
        null = self._manager.block_allocator._null_block
        return set() if null is None else {null.block_id}

    def _settled(self, key: TableKey, start: int) -> int:
        """A block that is not full can be exchanged, on a copy-on-write or a cache hit. A window drops any block."""
        manager = self._manager
        table = (manager.cross_block_tables if isinstance(key, str) else manager.block_tables)[key]
        return 0 if manager.max_block_sliding_window is not None else int(_full_slots(table) // manager.block_size)

    def refresh(self, groups: Mapping[int, Any]) -> None:
        tables = self._tables()
        changed: set[str] = set()
        ids = dict(zip(tables, map(_block_ids, tables.values()), strict=True))
        for key, gained in self._changes.find(ids, self._settled).items():
            if key not in tables:
                changed.add(request := self._owners.pop(key))
                self.keys[request].remove(key)
                if not self.keys[request]:
                    del self.keys[request]
                continue
            if key not in self._owners:
                self._owners[key] = key if isinstance(key, str) else groups[key].request_id
                self.keys.setdefault(self._owners[key], set()).add(key)
            if gained is None or not self._note_growth(self._owners[key], gained):
                changed.add(self._owners[key])
        for request in changed:
            self._recount(request)

    def _note_growth(self, request: str, gained: list[int]) -> bool:
        """Return whether these are new device blocks of a request with one table. Several tables can share blocks."""
        are_plain = self._device_ids.issuperset(gained) and self._null_ids().isdisjoint(gained)
        if len(self.keys[request]) > 1 or not are_plain:
            return False
        self.held[request][0].extend(gained)
        if request not in self.changed:
            self.grown.setdefault(request, []).extend(gained)
        return True

    def _recount(self, request: str) -> None:
        self.changed.add(request)
        self.grown.pop(request, None)
        if request not in self.keys:
            self.held.pop(request, None)
            return
        blocks = set(chain.from_iterable(map(self._changes.tables.__getitem__, self.keys[request])))
        blocks -= self._null_ids()
        self.held[request] = [*(blocks & self._device_ids)], [*(blocks - self._device_ids)]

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
