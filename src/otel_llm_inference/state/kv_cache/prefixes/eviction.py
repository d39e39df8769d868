"""What an engine's pool has evicted of its cached blocks, and what pools of other sizes would have."""

from collections.abc import Sequence

from otel_llm_inference.journal import events
from otel_llm_inference.state.kv_cache.cache import Cache, CacheObserver
from otel_llm_inference.state.kv_cache.prefixes.free_queue import FreeQueue, Pool
from otel_llm_inference.state.kv_cache.prefixes.misses import EVICTED, OTHER, RESET, Stretch
from otel_llm_inference.state.kv_cache.prefixes.tree import Node
from otel_llm_inference.state.totals import Totals

FACTORS = {"0.5": 0.5, "1": 1, "2": 2, "4": 4, "8": 8, "unlimited": float("inf")}
_HALF, REAL = 0, 1
NEARLY_FULL = 0.9  # where digests cover several pages, the model is only about as full as the pool
ROOM_PER_BLOCK = 2  # the pool's blocks that one block of tokens is taken to fill, where layers are of several kinds


class Eviction:
    """A pool of each size, all of which evict from one queue as the engine's own pool fills."""

    def __init__(
        self, described: events.PrefixCacheDescribed, cache: Cache, totals: Totals, observer: CacheObserver
    ) -> None:
        self._engine, self._cache, self._totals, self._observer = described.engine, cache, totals, observer
        self._size, self.policy = described.block_tokens, described.eviction
        self._page = described.page_tokens or self._size
        self.pools = [Pool(factor) for factor in FACTORS.values()]
        self.queue = FreeQueue(self.pools)
        self._reset_order = 0
        # Blocks that admissions have taken since the pool was last recorded: all, the new ones, and the evicted ones.
        self._taken = self._allocated = self._evicted = 0
        self._is_stale = self.has_been_full = False

    def admitted(self, allocated: int, reused: int) -> None:
        """A request has taken so many new blocks, and so many that were cached and held by nobody."""
        self._allocated += allocated
        self._taken += allocated + reused
        self._is_stale = True

    def reset(self) -> None:
        self._reset_order, self.has_been_full = self.queue.next_order, False
        for pool in self.pools:
            self.queue.empty(pool)

    def pool_changed(self) -> None:
        self._is_stale, self._taken, self._allocated, self._evicted = True, 0, 0, 0
        if self.policy is None and (gauge := self._cache.pools.get("device")) is not None:
            used = gauge.active + gauge.cached
            self.has_been_full |= used > NEARLY_FULL * (used + gauge.free)

    def settle(self, time: int) -> None:
        """Each pool evicts what it has no room for. An admission can evict what the next one would have hit."""
        cache = self._cache
        if not self._is_stale or self.policy is None or (gauge := cache.pools.get("device")) is None:
            return
        if self.policy == "leaves":
            self._settle_leaves(gauge, time)
            return
        self._is_stale, held, flushes = False, cache.held_by_live, self.policy == "all"
        size = gauge.active + gauge.cached + gauge.free + gauge.reserved
        for pool in self.pools[:-1]:
            if pool.factor != 1:
                if pool.blocks > (room := max(0, int(size * pool.factor) - gauge.reserved - held - self._taken)):
                    self.queue.evict(pool, 0 if flushes else room)
            elif (short := self._allocated - gauge.free - self._evicted) > 0:
                self._evict(0 if flushes else max(0, pool.blocks - short), time)
            elif not self._allocated and (flushes or not gauge.free):
                self._evict(gauge.cached + max(0, gauge.active - held), time)

    def _settle_leaves(self, gauge: events.PoolChanged, time: int) -> None:
        """A whole leaf is more than was needed, so only the pool's own count shows how much has gone."""
        if self._allocated:
            return
        self._is_stale, size, pages = False, gauge.active + gauge.cached + gauge.free, self._size // self._page
        self.has_been_full |= self.pools[REAL].blocks * pages + gauge.active > NEARLY_FULL * size
        for pool in self.pools[:-1]:
            if pool.factor != 1:
                self.queue.evict(pool, max(0, int(size * pool.factor) - gauge.active) // pages)
            elif self.has_been_full:
                self._evict(gauge.cached // pages, time)

    def _evict(self, most: int, time: int) -> None:
        for count, freed_at in self.queue.evict(self.pools[REAL], most):
            self._evicted += count * bool(self._allocated)
            self._count_evictions(count, time - freed_at)

    def count_missed(self, path: Sequence[Node], hit: int, hittable: int, time: int) -> None:
        """The engine has evicted what it did not hit, even if the model was a step behind and still has it."""
        for node in path:
            kept_until = 0 if node.refs else node.start + self.pools[REAL].holds(node)
            if (count := min(kept_until, hittable) - max(hit, node.start)) > 0:
                self._count_evictions(count, time - node.freed_at)

    def _count_evictions(self, blocks: int, age: int) -> None:
        pages = blocks * self._size // self._page
        if self.policy != "leaves":  # else the engine counts them, and only their age is ours
            self._totals.evictions[""] += pages
        self._observer.blocks_evicted(self._engine, pages, age)

    def reach(self, path: Sequence[Node], seen: int, order: int, held: int) -> list[int]:
        """The blocks that each pool would have hit."""
        known, reach = path[-1].end if path else 0, [0, *[held] * (len(self.pools) - 1)]
        for node in path:
            for at, pool in enumerate(self.pools):
                was_in = at == _HALF or node.was_in >> at & 1
                if node.start <= reach[at]:
                    reach[at] = max(
                        reach[at], node.start + (len(node.digests) * was_in if node.refs else pool.holds(node))
                    )
        if seen > known:
            reach = [
                max(seen, each) if each >= known and order >= pool.oldest else each
                for each, pool in zip(reach, self.pools, strict=True)
            ]
        reach[_HALF], reach[REAL] = min(reach[_HALF], held), held
        return reach

    def kept_blocks(self, node: Node) -> int:
        """How many of a free node's blocks the engine still has, from its first."""
        if self.policy is None and self.has_been_full:
            # In whatever order it evicts, and whatever its other layers take, it has the blocks that it freed last.
            gauge = self._cache.pools["device"]
            if (self.queue.next_order - node.order) * self._size > gauge.cached * self._page / ROOM_PER_BLOCK:
                return 0
        return self.pools[REAL].holds(node)

    def causes(self, node: Node, batch_size: int) -> list[Stretch]:
        """Why a free node's blocks would not be hit."""
        if self.was_reset_after(node.order):
            return [(node.end, RESET)]
        if self.policy is None:
            return [(node.end, OTHER)]
        if self.policy == "leaves":
            return [(node.end, EVICTED if self.has_been_full else OTHER)]
        # Running requests can have evicted it in this very step, which the pool does not show yet.
        gauge = self._cache.pools.get("device")
        is_full = gauge is not None and gauge.free < self._allocated + batch_size
        safe = self.pools[REAL].holds(node)
        if is_full:
            safe = 0 if self.policy == "all" else min(safe, self.pools[_HALF].holds(node))
        return [(node.start + safe, OTHER), (node.end, EVICTED)]

    def was_reset_after(self, order: int) -> bool:
        return order < self._reset_order
