"""Counts a vLLM block pool by state. vLLM itself does not distinguish cached blocks from free ones."""

import weakref
from itertools import chain
from typing import Any

from otel_llm_inference.capture.patching import patcher
from otel_llm_inference.capture.patching.guard import guard
from otel_llm_inference.capture.patching.hook import Hook
from otel_llm_inference.capture.patching.hot import Hot
from otel_llm_inference.native import choose


class PoolCount:
    """Take allocated blocks out of `cached`. Hooks put all others that may have changed in `suspects`."""

    __slots__ = ("blocks", "cached", "queue", "reserved", "suspects", "usable")

    def __init__(self, pool: Any) -> None:
        self.blocks, self.queue = pool.blocks, pool.free_block_queue
        self.cached: set[int] = set()
        self.suspects: list[Any] = []
        self.usable: int = self.queue.num_free_blocks
        self.reserved: int = pool.num_gpu_blocks - self.usable
        for holder, hooks in (pool, POOL_HOOKS), (self.queue, QUEUE_HOOKS):
            counts[id(holder)] = self
            patcher.apply_to_class_of(holder, hooks)
        weakref.finalize(pool, _forget, id(pool), id(self.queue)).atexit = False

    def recount_if_blind(self) -> None:
        if any(each.state not in (None, "active") for each in _GUARDS):
            self.suspects += self.blocks

    def count(self) -> tuple[int, int, int, int]:
        """Active, cached, free and reserved blocks."""
        cached, unused = self.cached, self.queue.num_free_blocks
        if suspects := self.suspects:
            self.suspects = []
            for block in suspects:
                if block.ref_cnt or block.block_hash is None:
                    cached.discard(block.block_id)
                else:
                    cached.add(block.block_id)
        return self.usable - unused, len(cached), unused - len(cached), self.reserved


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
        count.suspects += map(count.blocks.__getitem__, count.cached.intersection(ids))


def _reset(pool: Any, _: Any) -> None:
    if count := counts.get(id(pool)):
        _evict(pool, count.cached)


POOL_HOOKS = [
    Hook("vllm.pool.touch", "touch", Hot(choose(suspect))),
    Hook("vllm.pool.evict", "evict_blocks", Hot(_evict), optional=True),
    Hook("vllm.pool.reset", "reset_prefix_cache", Hot(_reset)),
]
QUEUE_HOOKS = [
    Hook("vllm.pool.release", "append_n", Hot(choose(suspect))),
    Hook("vllm.pool.release", "prepend_n", Hot(choose(suspect)), optional=True),
]
_GUARDS = [guard(hook.name) for hook in (*POOL_HOOKS, *QUEUE_HOOKS)]
