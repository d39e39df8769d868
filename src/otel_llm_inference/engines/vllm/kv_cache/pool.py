"""Counts a vLLM block pool by state. vLLM itself does not distinguish cached blocks from free ones."""

import weakref
from collections.abc import Iterable
from itertools import chain
from typing import Any

from otel_llm_inference.capture.scheduler import table_listing
from otel_llm_inference.native import choose
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hook import Hook
from otel_llm_inference.patching.hot import Hot


class PoolCount:
    """Allocated blocks must be passed to `take`. Hooks put all others that may have changed in `suspects`."""

    __slots__ = ("blocks", "cached", "is_cached", "queue", "reserved", "suspects", "unswept", "usable")

    def __init__(self, pool: Any) -> None:
        self.blocks, self.queue = pool.blocks, pool.free_block_queue
        # By block id. A set would stop the engine for a rehash of all its members each time that it filled up.
        self.is_cached = bytearray(len(self.blocks))
        self.cached = 0
        self.unswept = 0  # blocks that the recount under way has yet to look at
        self.suspects: list[Any] = []
        self.usable: int = self.queue.num_free_blocks
        self.reserved: int = pool.num_gpu_blocks - self.usable
        for holder, hooks in (pool, POOL_HOOKS), (self.queue, QUEUE_HOOKS):
            counts[id(holder)] = self
            patcher.apply_to_class_of(holder, hooks)
        weakref.finalize(pool, _forget, id(pool), id(self.queue)).atexit = False

    def take(self, ids: Iterable[int]) -> None:
        is_cached = self.is_cached
        for id in filter(is_cached.__getitem__, ids) if self.cached else ():
            is_cached[id] = False
            self.cached -= 1

    def recount_if_blind(self) -> None:
        """Each `count` then looks at one slice of the pool."""
        if not self.unswept and any(each.state not in (None, "active") for each in _GUARDS):
            self.unswept = len(self.blocks)

    def count(self) -> tuple[int, int, int, int]:
        """Active, cached, free and reserved blocks."""
        if end := self.unswept:
            self.unswept = max(0, end - table_listing.MAX_SLICE_IDS)
            self.suspects += self.blocks[self.unswept : end]
        if suspects := self.suspects:
            self.suspects, is_cached = [], self.is_cached
            for block in suspects:
                id, is_now = block.block_id, not block.ref_cnt and block.block_hash is not None
                self.cached += is_now - is_cached[id]
                is_cached[id] = is_now
        unused = self.queue.num_free_blocks
        cached = min(self.cached, unused)  # it can be too high until a recount ends
        return self.usable - unused, cached, unused - cached, self.reserved


counts: dict[int, PoolCount] = {}  # by the id of a pool, and by that of its queue


def _forget(*keys: int) -> None:
    for key in keys:
        counts.pop(key, None)


def suspect(holder: Any, blocks: Any) -> None:
    if blocks and (count := counts.get(id(holder))):
        # Until vLLM 0.13, `touch` gets a list for each group.
        count.suspects += chain.from_iterable(blocks) if isinstance(blocks[0], list | tuple) else blocks


def _evict(pool: Any, ids: Any) -> None:
    if count := counts.get(id(pool)):
        count.suspects += [count.blocks[at] for at in ids if 0 <= at < len(count.blocks)]


def _reset(_: object, pool: Any, first: Any, is_done: Any, error: BaseException | None) -> None:
    if (count := counts.get(id(pool))) is None or is_done is False:
        return
    if is_done is True:
        count.is_cached, count.cached = bytearray(len(count.blocks)), 0
    else:  # it failed on the way, or does not say what it did
        count.unswept = len(count.blocks)


POOL_HOOKS = [
    Hook("vllm.pool.touch", "touch", Hot(choose(suspect))),
    Hook("vllm.pool.evict", "evict_blocks", Hot(_evict), optional=True),
    Hook("vllm.pool.reset", "reset_prefix_cache", Hot(None, _reset)),
]
QUEUE_HOOKS = [
    Hook("vllm.pool.release", "append_n", Hot(choose(suspect))),
    Hook("vllm.pool.release", "prepend_n", Hot(choose(suspect)), optional=True),
]
_GUARDS = [guard(hook.name) for hook in (*POOL_HOOKS, *QUEUE_HOOKS)]
