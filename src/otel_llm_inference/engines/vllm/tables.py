"""Keeps a ledger equal to the V1 block tables, reading a request's table only when it has changed."""

from collections.abc import Iterable, Mapping
from itertools import chain, compress
from operator import attrgetter
from typing import Any

from otel_llm_inference.engines.vllm.pool import block_id
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Call, Hook
from otel_llm_inference.probes.ledger import BlockLedger

# Managers whose tables have a slot for every token, null or not.
_POSITIONAL = {"FullAttentionManager", "SlidingWindowManager", "ChunkedLocalAttentionManager"}
_computed_tokens = attrgetter("num_computed_tokens")


class Tables:
    def __init__(self, cache_manager: Any) -> None:
        pool = cache_manager.block_pool
        self._managers = [each for each in cache_manager.coordinator.single_type_managers if each.block_pool is pool]
        self._tables: list[dict[str, list[Any]]] = [each.req_to_blocks for each in self._managers]
        self._null = pool.null_block.block_id
        kinds = {type(each).__name__ for each in self._managers}
        self._only_grow = kinds == {"FullAttentionManager"}
        self._is_positional = kinds <= _POSITIONAL
        self.ledger = BlockLedger()
        self.stale: set[str] = set()
        if not self._only_grow:
            patcher.apply_to_object(pool, [Hook("vllm.pool.free", "free_blocks", self._freed)])

    def __len__(self) -> int:
        return len(self._tables)

    def _freed(self, call: Call) -> None:
        # A window that slides passes a list. A whole table comes as an iterator, which must not be consumed.
        if isinstance(call.first, list):
            for block in map(block_id, call.first):
                self.stale.update(self.ledger.holders(block))

    def grew(self, running: Any) -> None:
        for id, groups in compress(zip(running.req_ids, running.new_block_ids, strict=True), running.new_block_ids):
            if self._only_grow and id in self.ledger.held and id not in self.stale:
                self.ledger.grow(id, set(chain.from_iterable(groups)))
            else:
                self.stale.add(id)

    def blocks_of(self, request: str) -> set[int]:
        blocks = {*chain.from_iterable(map(block_id, table.get(request, ())) for table in self._tables)}
        blocks.discard(self._null)
        return blocks

    def sizes(self) -> dict[str, int]:
        if self._only_grow:
            return {id: sum(len(table.get(id, ())) for table in self._tables) for id in self._tables[0]}
        return {id: len(self.blocks_of(id)) for id in self._holders()}

    def _holders(self) -> set[str]:
        return set().union(*self._tables)

    def refresh(self) -> None:
        ledger = self.ledger
        # A request also gains blocks outside any batch, for a load, and keeps them after its end, for a store.
        if self.stale or len(self._tables[0]) != len(ledger.held):
            holders = self._holders()
            for request in ledger.held.keys() - holders:
                ledger.release(request)
            due = (self.stale & holders) | (holders - ledger.held.keys())
            self.stale = self._restate(due)

    def _restate(self, requests: Iterable[str]) -> set[str]:
        """Return those with an empty table: they can gain blocks with no other sign."""
        for request in requests:
            self.ledger.restate(request, self.blocks_of(request))
        return {request for request in requests if not self.ledger.held[request]}

    def fill(self, requests: Mapping[str, Any]) -> float | None:
        """A shared block is always full, so the empty slots of different requests never overlap."""
        if not self._is_positional or not self.ledger.in_use:
            return None
        empty = 0.0
        for manager, table in zip(self._managers, self._tables, strict=True):
            tokens = sum(map(_computed_tokens, filter(None, map(requests.get, table))))
            empty += sum(map(len, table.values())) - tokens / manager.block_size
        return min(1.0, max(0.0, 1 - empty / len(self.ledger.in_use)))
