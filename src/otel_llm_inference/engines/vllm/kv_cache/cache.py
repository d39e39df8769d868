"""Records a V1 scheduler's KV cache. Block ids come from its output; a table is read only if that omits a change."""

import sys
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter, is_not
from typing import Any

from otel_llm_inference.capture.scheduler import table_listing
from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder
from otel_llm_inference.capture.scheduler.table_listing import Table, TableLister
from otel_llm_inference.engines.vllm.kv_cache import offload
from otel_llm_inference.engines.vllm.kv_cache.host_copies import HostCopies
from otel_llm_inference.engines.vllm.kv_cache.pool import PoolCount
from otel_llm_inference.journal.events import BlockPool, BlocksChanged, BlockTable
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hook import Hook
from otel_llm_inference.patching.hot import ById, Hot

# Managers whose tables have a slot for every token, and whose null blocks all come first.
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
_MAX_FRAMES_TO_MANAGER = 5
_block_id, _computed_tokens = attrgetter("block_id"), attrgetter("num_computed_tokens")
_host_guard = guard("vllm.kv_cache.host")


class CacheWatch:
    """What is recorded of one scheduler's KV cache."""

    __slots__ = (
        "_block_sizes",
        "_failed_loads",
        "_lister",
        "_null",
        "_nulls_lead",
        "_recorder",
        "_requests",
        "_slides",
        "_tables",
        "first_table",
        "freed",
        "has_connector",
        "holders",
        "host",
        "is_plain",
        "pool",
        "stale",
    )

    def __init__(self, scheduler: Any, recorder: SchedulerRecorder) -> None:
        self._recorder, self._requests = recorder, scheduler.requests
        pool, managers = (
            scheduler.kv_cache_manager.block_pool,
            scheduler.kv_cache_manager.coordinator.single_type_managers,
        )
        counted = [each.block_pool is pool for each in managers]
        managers = list(compress(managers, counted))
        kinds = {type(each).__name__ for each in managers}
        self._tables: list[dict[str, list[Any]]] = [each.req_to_blocks for each in managers]
        self.first_table = self._tables[0]
        self._block_sizes = [each.block_size for each in managers] if kinds <= _POSITIONAL else None
        self._null, self._slides = pool.null_block, kinds != {"FullAttentionManager"}
        self._nulls_lead = [type(each).__name__ in _POSITIONAL for each in managers]
        self._lister = TableLister(recorder, self._table, self._held_ids, self._sizes)
        self.has_connector = getattr(scheduler, "connector", True) is not None
        # The scheduler's output, and what our hooks see, shows each change to a running request's tables.
        self.is_plain = kinds <= _APPENDING and all(counted)
        self.holders: set[str] = set()
        self._failed_loads: set[str] = set()
        self.stale: set[str] = set()  # requests whose tables are to be read whole
        self.freed: list[tuple[str, list[int]]] = []
        self.pool = PoolCount(pool)
        tier = offload.find_tier(scheduler)
        self.host = None if isinstance(tier, str) else _host_guard.run(HostCopies, tier)
        recorder.describe_tables([BlockPool()], [0] * len(managers), pool.null_block.block_id)
        if self._slides:
            _freed_by_pool.attach(pool, self.freed)
            patcher.apply_to_class_of(pool, WINDOW_HOOKS)

    def read(self, scheduler: Any, output: Any) -> None:
        """`output` is that of the step that has just been scheduled, if one has."""
        grown: dict[str, BlockTable] = {}
        tables: dict[str, BlockTable] = {}
        holders = self.holders
        if output is not None:
            running = output.scheduled_cached_reqs
            grown = dict(
                zip(compress(running.req_ids, running.new_block_ids), filter(None, running.new_block_ids), strict=True)
            )
            for id in getattr(running, "resumed_req_ids", ()):
                tables[id] = grown.pop(id, ())
            for new in output.scheduled_new_reqs:
                tables[new.req_id] = new.block_ids
            holders.update(tables)
        on_host = self.read_host(output, tables) if self.host is not None else {}
        freed = self.freed.copy()
        self.freed.clear()
        if not self.is_plain:
            self.stale.update(grown, tables, dict(freed))
            grown = {}
        if self.has_connector:
            # In one step, and in no batch, these may give up their blocks and get others for another try.
            self.stale |= self._failed_loads
            self._failed_loads = set(getattr(scheduler, "failed_recving_kv_req_ids", ()))
        sizes: dict[str, list[int]] = {}
        if whole := self._to_read_whole():
            tables = {id: table for id, table in tables.items() if id not in whole}
        if grown or tables:
            self.pool.take(chain.from_iterable(chain(*grown.values(), *tables.values())))
            if sum(map(len, chain(*tables.values()))) > table_listing.MAX_CHANGE_IDS:
                whole, tables = whole | tables.keys(), {}
        if whole:
            read, sizes = self._lister.changed(whole)
            tables |= read
        self._recorder.blocks(BlocksChanged(self._recorder.engine, grown, tables, freed, on_host, sizes=sizes))
        self._lister.list_slice()
        if not holders:
            self.pool.recount_if_blind()
        self._recorder.pool("device", *self.pool.count())
        self._recorder.fill(bool(holders), self._empty_blocks)

    def read_host(self, output: Any, joined: Iterable[str]) -> dict[str, int]:
        """Record the host's pool, and return the counts of copies that have changed. There must be a `host`."""
        assert self.host is not None
        return _host_guard.run(self.host.read, self._recorder, self._requests, joined, output) or {}

    @property
    def has_work_left(self) -> bool:
        """The next call must come to `read`, whatever the scheduler does in it."""
        return bool(self.stale or self._failed_loads or self._recorder.owed_tables or self.pool.unswept)

    def snapshot(self) -> BlocksChanged:
        on_host = {id: count for id, count in self.host.counts.items() if count} if self.host else {}
        return self._lister.snapshot(self.holders, on_host)

    def sizes(self) -> dict[str, int]:
        """Each request's blocks in the middle of a step, before the step's output shows who grew."""
        first = self.first_table
        if not self._slides and len(self._tables) == 1:
            return dict(zip(first, map(len, first.values()), strict=True))
        return {id: sum(self._sizes(self._table(id))) for id in first}

    def _to_read_whole(self) -> set[str]:
        """Return the requests whose tables may have changed unseen, and bring `holders` up to date."""
        whole, self.stale = self.stale, set()
        for request in whole:
            self._note_holder(request)
        # A request also gains blocks outside any batch, for a load, and keeps them after its end, for a store.
        first, holders = self.first_table, self.holders
        if len(first) != len(holders) or (self.has_connector and first.keys() != holders):
            for request in holders ^ set().union(*self._tables):
                self._note_holder(request)
                whole.add(request)
        return whole

    def _note_holder(self, request: str) -> None:
        if table := self._table(request):
            self.holders.add(request)
            if not any(table):  # an empty table can gain blocks with no other sign
                self.stale.add(request)
        else:
            self.holders.discard(request)

    def _table(self, request: str) -> Table:
        table = [each.get(request, ()) for each in self._tables]
        return () if table.count(()) == len(table) else table

    def _held_ids(self, blocks: Sequence[Any]) -> list[int]:
        ids = [*map(_block_id, blocks)]
        self.pool.take(ids)
        return ids

    def _sizes(self, table: Table) -> list[int]:
        """Only a table that can have null blocks anywhere, such as a state-space layer's, is walked."""
        is_real, nulls = partial(is_not, self._null), repeat(self._null)
        return [
            len(blocks) - bisect_left(blocks, True, key=is_real) if nulls_lead else sum(map(is_not, blocks, nulls))
            for blocks, nulls_lead in zip(table, self._nulls_lead, strict=False)
        ]

    def _empty_blocks(self) -> float | None:
        """A shared block is always full, so the empty slots of different requests never overlap."""
        self.pool.recount_if_blind()
        if self._block_sizes is None:
            return None
        empty = 0.0
        for size, table in zip(self._block_sizes, self._tables, strict=True):
            tokens = sum(map(_computed_tokens, filter(None, map(self._requests.get, table))))
            empty += sum(map(len, table.values())) - tokens / size
        return empty


_freed_by_pool: ById[list[tuple[str, list[int]]]] = ById()


def _free(pool: Any, blocks: Any) -> None:
    """A window that slides passes a list. A whole table comes as an iterator, which must not be consumed."""
    if type(blocks) is not list or not blocks or (freed := _freed_by_pool.get(id(pool))) is None:
        return
    # The pool is not given the request, and a hook on the manager would run for each request in each step.
    frame = sys._getframe(1)
    for _ in range(_MAX_FRAMES_TO_MANAGER):
        if "request_id" in frame.f_code.co_varnames:
            if hasattr((names := frame.f_locals).get("self"), "req_to_blocks"):  # else a copy's pin is let go
                freed.append((names["request_id"], list(map(_block_id, blocks))))
            return
        frame = frame.f_back or frame


WINDOW_HOOKS = [Hook("vllm.pool.free", "free_blocks", Hot(_free))]
