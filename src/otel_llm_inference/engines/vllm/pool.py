"""Counts a vLLM block pool by state. vLLM itself does not tell cached blocks from free ones."""

from itertools import chain
from operator import attrgetter
from typing import Any

from otel_llm_inference.capture.patching import patcher
from otel_llm_inference.capture.patching.hook import Call, Hook

block_id = attrgetter("block_id")


class PoolCount:
    """Looks only at blocks that may have changed: those put in `suspects`, and those that are pinned."""

    def __init__(self, pool: Any, suspects: set[int]) -> None:
        self._pool = pool
        self.suspects = suspects
        self._cached: set[int] = set()
        self._pinned: set[int] = set()  # in use but in no request's table, as during a copy
        self._reserved = pool.num_gpu_blocks - pool.get_num_free_blocks()
        patcher.apply_to_object(
            pool,
            [
                Hook("vllm.pool.touch", "touch", self._touched),
                Hook("vllm.pool.evict", "evict_blocks", self._evicted, optional=True),
                Hook("vllm.pool.reset", "reset_prefix_cache", self._reset),
            ],
        )

    def _touched(self, call: Call) -> None:
        blocks = call.first
        if blocks and isinstance(blocks[0], list | tuple):  # until vLLM 0.13, one for each group
            blocks = chain.from_iterable(blocks)
        self.suspects.update(map(block_id, blocks))

    def _evicted(self, call: Call) -> None:
        self.suspects.update(call.first)

    def _reset(self, call: Call) -> None:
        self.suspects |= self._cached

    def count(self, held: dict[int, str]) -> tuple[int, int, int, int]:
        """Active, cached, free and reserved blocks. `held` are those in requests' tables."""
        if self.suspects or self._pinned:
            blocks, suspects = self._pool.blocks, self.suspects
            if self._pinned:
                suspects |= self._pinned
                self._pinned.clear()
            self._cached -= suspects
            for id in suspects.difference(held):  # given a plain dict, this goes through the set and not the dict
                block = blocks[id]
                if block is self._pool.null_block:
                    continue
                if block.ref_cnt:
                    self._pinned.add(id)
                elif block.block_hash is not None:
                    self._cached.add(id)
            suspects.clear()
        unused, cached = self._pool.get_num_free_blocks(), len(self._cached)
        return self._pool.num_gpu_blocks - unused - self._reserved, cached, unused - cached, self._reserved
