"""Keeps a ledger equal to the V1 block tables, with work in proportion to the blocks that changed.

A table is read whole when its request joins the batch. After that it gains slots at its end, and loses
blocks by having their slots set to null.
"""

from collections.abc import Collection
from itertools import compress, count, repeat
from operator import attrgetter, contains, ne
from typing import Any

from otel_llm_inference.capture.ledger import BlockLedger
from otel_llm_inference.capture.patching import patcher
from otel_llm_inference.capture.patching.hook import Call, Hook
from otel_llm_inference.engines.vllm.pool import block_id

# Managers whose tables have a slot for every token, null or not.
_POSITIONAL = {"FullAttentionManager", "SlidingWindowManager", "ChunkedLocalAttentionManager"}
# With any other, which might put a block in an old slot, a table that changes is read whole.
_APPENDING = _POSITIONAL | {
    "CircularBufferManager",
    "CrossAttentionManager",
    "DFlashSlidingWindowManager",
    "MambaManager",
    "RSWAManager",
    "SinkFullAttentionManager",
}
_computed_tokens = attrgetter("num_computed_tokens")


class Tables:
    def __init__(self, scheduler: Any) -> None:
        self._requests, cache_manager = scheduler.requests, scheduler.kv_cache_manager
        self._has_connector = getattr(scheduler, "connector", True) is not None
        pool = cache_manager.block_pool
        self._managers = [each for each in cache_manager.coordinator.single_type_managers if each.block_pool is pool]
        self._tables: list[dict[str, list[Any]]] = [each.req_to_blocks for each in self._managers]
        self.exist = bool(self._tables)  # a model may have no KV cache
        self._slots_read: list[dict[str, int]] = [{} for _ in self._tables]
        self._null = pool.null_block.block_id
        kinds = {type(each).__name__ for each in self._managers}
        self._slides = kinds != {"FullAttentionManager"}
        self._appends = kinds <= _APPENDING
        self._is_positional = kinds <= _POSITIONAL
        # Block -> its slot times the number of groups, plus its group. All its holders have it in the same place.
        self._places: dict[int, int] = {}
        self._freed: list[Any] = []
        self.ledger = BlockLedger()
        self.stale: set[str] = set()  # requests whose tables are to be read whole
        if self._slides:
            patcher.apply_to_object(pool, [Hook("vllm.pool.free", "free_blocks", self._note_freed)])

    def _note_freed(self, call: Call) -> None:
        # A window that slides passes a list. A whole table comes as an iterator, which must not be consumed.
        if isinstance(blocks := call.first, list):
            self._freed += blocks

    def _drop_slid(self) -> None:
        """The pool is not told who let go of a block, and it may have been a copy's pin: the slot tells."""
        freed, self._freed = set(map(block_id, self._freed)), []
        ledger, tables = self.ledger, self._tables
        for block in freed & ledger.in_use.keys():
            if not self._appends:
                self.stale.update(ledger.holders(block))
                continue
            slot, group = divmod(self._places[block], len(tables))
            for request in tuple(ledger.holders(block)):
                blocks = tables[group].get(request, ())
                if slot >= len(blocks) or blocks[slot].block_id != block:
                    ledger.drop(request, block)

    def grew(self, requests: Collection[str]) -> None:
        if self._freed:  # first, since a block that slid out may have a new place already
            self._drop_slid()
        add, stale = self.ledger.add, self.stale
        for group, table in enumerate(self._tables):
            slots_read = self._slots_read[group]
            for request in requests:
                if request in stale or request not in slots_read or not self._appends:
                    stale.add(request)
                    continue
                blocks, read = table.get(request, ()), slots_read[request]
                slots_read[request] = len(blocks)
                for slot in range(read, len(blocks)):
                    if (block := blocks[slot].block_id) != self._null:
                        add(request, block)
                        if self._slides:
                            self._places[block] = slot * len(self._tables) + group

    def sizes(self) -> dict[str, int]:
        """Each request's blocks in the middle of a step, before the step's output tells who grew."""
        grown: set[str] = set()
        for table, slots_read in zip(self._tables, self._slots_read, strict=True):
            grown.update(compress(table, map(ne, map(len, table.values()), map(slots_read.get, table))))
        may_yet_change = self.stale.copy()
        self.grew(grown)
        self.refresh()
        self.stale |= may_yet_change
        return dict(zip(self.ledger.held, map(len, self.ledger.held.values()), strict=True))

    def refresh(self) -> None:
        if self._freed:
            self._drop_slid()
        first, held = self._tables[0], self.ledger.held
        if self.stale or len(first) != len(held):
            due, self.stale = self.stale, set()
            for request in due:
                self._read_whole(request)
            # A request also gains blocks outside any batch, for a load, and keeps them after its end, for a store.
            if len(first) != len(held) or (self._has_connector and first.keys() != held.keys()):
                for request in held.keys() ^ set().union(*self._tables):
                    self._read_whole(request)

    def _read_whole(self, request: str) -> None:
        if not any(map(contains, self._tables, repeat(request))):
            self.ledger.release(request)
            for slots_read in self._slots_read:
                slots_read.pop(request, None)
            return
        held: set[int] = set()
        for group, table in enumerate(self._tables):
            blocks = list(map(block_id, table.get(request, ())))
            held.update(blocks)
            self._slots_read[group][request] = len(blocks)
            if self._slides:
                self._places.update(zip(blocks, count(group, len(self._tables))))
        held.discard(self._null)
        self.ledger.restate(request, held)
        if not held:  # an empty table can gain blocks with no other sign
            self.stale.add(request)

    def fill(self) -> float | None:
        """A shared block is always full, so the empty slots of different requests never overlap."""
        if not self._is_positional:
            return None
        empty = 0.0
        for manager, table in zip(self._managers, self._tables, strict=True):
            tokens = sum(map(_computed_tokens, filter(None, map(self._requests.get, table))))
            empty += sum(map(len, table.values())) - tokens / manager.block_size
        return min(1.0, max(0.0, 1 - empty / len(self.ledger.in_use)))
