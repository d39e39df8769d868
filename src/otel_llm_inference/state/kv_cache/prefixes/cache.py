"""Follows each request's blocks through the model, and gives every prompt token that missed a cause."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence

from otel_llm_inference import text
from otel_llm_inference.journal import events
from otel_llm_inference.state.kv_cache.cache import Cache, CacheObserver
from otel_llm_inference.state.kv_cache.prefixes.forgotten import Forgotten
from otel_llm_inference.state.kv_cache.prefixes.free_queue import FreeQueue, Pool
from otel_llm_inference.state.kv_cache.prefixes.tree import Node, Tree
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.scheduler import Scheduler
from otel_llm_inference.state.totals import Totals

CAUSES = NEW, EVICTED, PARTIAL_BLOCK, IN_FLIGHT, RESET, OTHER = (
    "new",
    "evicted",
    "partial_block",
    "in_flight",
    "reset",
    "other",
)
FACTORS = {"0.5": 0.5, "1": 1, "2": 2, "4": 4, "8": 8, "unlimited": float("inf")}
_HALF, _REAL = 0, 1
MAX_NODES, MAX_BLOCKS = 1 << 16, 1 << 21
NEARLY_FULL = 0.9  # where digests cover several pages, the model is only about as full as the pool


class _Chain:
    """The digests of one request's blocks, and where it is in the tree."""

    __slots__ = ("copies", "digests", "hit_limit", "last")

    def __init__(self, digests: array[int], hit_limit: int | None) -> None:
        self.digests, self.hit_limit = digests, hit_limit
        self.last: Node | None = None  # while it holds blocks
        self.copies = 0  # blocks that it computes although the cache has them


class PrefixCache:
    """A model of an engine's prefix cache, at its real size and at several others."""

    def __init__(
        self,
        described: events.PrefixCacheDescribed,
        scheduler: Scheduler,
        cache: Cache,
        totals: Totals,
        observer: CacheObserver,
    ) -> None:
        self._scheduler, self._cache, self._totals, self._observer = scheduler, cache, totals, observer
        self._size, self._eviction = described.block_tokens, described.eviction
        self._batch_size = 0  # of the last step scheduled
        self._page = described.page_tokens or self._size
        self._tails = 0  # cached tokens past their requests' last digests, which take room all the same
        self._tree, self._forgotten = Tree(), Forgotten()
        self._pools = [Pool(factor) for factor in FACTORS.values()]
        self._queue = FreeQueue(self._pools)
        self._chains: dict[str, _Chain] = {}
        self._reset_order = 0
        # Blocks that admissions have taken since the pool was last recorded: all, the new ones, and the evicted ones.
        self._taken = self._allocated = self._evicted = 0
        self._is_stale = self._has_been_full = False
        totals.misses.update(dict.fromkeys(CAUSES, 0))
        totals.hits["device"] += 0
        if self._eviction is not None:
            totals.projected_hits.update(dict.fromkeys(FACTORS, 0))
            totals.evictions[""] += 0

    def hashed(self, event: events.BlocksHashed) -> None:
        chain = self._chains.get(event.request)
        if chain is None and not event.first and event.request in self._scheduler.requests:
            self._chains[event.request] = _Chain(array("q", event.digests), event.hit_limit)
        elif chain is not None and event.first <= len(chain.digests):
            chain.digests.extend(event.digests[len(chain.digests) - event.first :])

    def admitted(self, request: Request, event: events.RequestAdmitted, batch_size: int, time: int) -> None:
        is_first, self._batch_size = request.first_step is None and request.half != "decode", batch_size
        self.settle(time)
        chain, prompt = self._chains.get(request.id), request.prompt_tokens or 0
        held, misses = (
            (event.cached_tokens - event.loaded_tokens) // self._size,
            Counter({OTHER: prompt - event.cached_tokens}),
        )
        reach = [held] * len(self._pools)
        allocated, unheld = prompt // self._size + 1 - held, self._pools[_REAL].blocks
        if chain is not None and chain.last is None:
            path = self._tree.match(self._tree.root, chain.digests)
            known = path[-1].end if path else 0
            limit = prompt - 1 if chain.hit_limit is None else min(prompt - 1, chain.hit_limit)
            seen, order = self._forgotten.take(chain.digests[known:])
            self._queue.take_forgotten(order, max(seen, held - known))
            if is_first and len(chain.digests) >= (prompt - 1) // self._size:
                request.prefix_tokens, request.prefix_id = known * self._size, path[-1].user if path else None
                misses, reach = self._look_up(path, known + seen, order, prompt, limit, event)
                if misses[EVICTED] and self._eviction == "lru":
                    self._count_missed_evictions(path, held, limit // self._size, time)
            self._hold(chain, path, request.id, limit // self._size)
        self._allocated += allocated
        self._taken += allocated + min(held, unheld - self._pools[_REAL].blocks)
        self._is_stale = True
        if is_first:
            self._count(request, event, +misses, reach)

    def left(self, id: str, computed_tokens: int, time: int, has_ended: bool) -> None:
        chain = self._chains.pop(id, None) if has_ended else self._chains.get(id)
        if chain is None or (last := chain.last) is None:
            return
        computed = computed_tokens // self._size
        if len(more := chain.digests[last.end : computed]):
            last = self._lengthen(chain, last, more, text.name(id))
        if self._page < self._size:
            whole, self._tails = divmod(self._tails + computed_tokens % self._size * (last.end == computed), self._size)
            chain.copies += whole
        if chain.copies:
            self._queue.append(Node(None, 0, array("q", bytes(8 * chain.copies))), time)
        chain.last, chain.copies = None, 0
        self._release(last, id, computed, time)
        while self._queue and (self._tree.blocks > MAX_BLOCKS or max(self._tree.nodes, len(self._queue)) > MAX_NODES):
            if (oldest := self._queue.forget_oldest()).parent is not None:
                self._tree.remove(oldest)
                self._forgotten.add(oldest)

    def reset(self) -> None:
        self._reset_order, self._has_been_full = self._queue.next_order, False
        for pool in self._pools:
            self._queue.empty(pool)

    def evicted(self, pages: int) -> None:
        self._totals.evictions[""] += pages

    def pool_changed(self) -> None:
        self._is_stale, self._taken, self._allocated, self._evicted = True, 0, 0, 0

    def settle(self, time: int) -> None:
        """Each pool evicts what it has no room for. An admission can evict what the next one would have hit."""
        cache = self._cache
        if not self._is_stale or self._eviction is None or (gauge := cache.pools.get("device")) is None:
            return
        if self._eviction == "leaves":
            self._settle_leaves(gauge, time)
            return
        self._is_stale, held, flushes = False, cache.held_by_live, self._eviction == "all"
        size = gauge.active + gauge.cached + gauge.free + gauge.reserved
        for pool in self._pools[:-1]:
            if pool.factor != 1:
                if pool.blocks > (room := max(0, int(size * pool.factor) - gauge.reserved - held - self._taken)):
                    self._queue.evict(pool, 0 if flushes else room)
            elif (short := self._allocated - gauge.free - self._evicted) > 0:
                self._evict(0 if flushes else max(0, pool.blocks - short), time)
            elif not self._allocated and (flushes or not gauge.free):
                self._evict(gauge.cached + max(0, gauge.active - held), time)

    def _settle_leaves(self, gauge: events.PoolChanged, time: int) -> None:
        """A whole leaf is more than was needed, so only the pool's own count shows how much has gone."""
        if self._allocated:
            return
        self._is_stale, size, pages = False, gauge.active + gauge.cached + gauge.free, self._size // self._page
        self._has_been_full |= self._pools[_REAL].blocks * pages + gauge.active > NEARLY_FULL * size
        for pool in self._pools[:-1]:
            if pool.factor != 1:
                self._queue.evict(pool, max(0, int(size * pool.factor) - gauge.active) // pages)
            elif self._has_been_full:
                self._evict(gauge.cached // pages, time)

    def _evict(self, most: int, time: int) -> None:
        for count, freed_at in self._queue.evict(self._pools[_REAL], most):
            self._evicted += count * bool(self._allocated)
            self._count_evictions(count, time - freed_at)

    def _count_missed_evictions(self, path: Sequence[Node], hit: int, hittable: int, time: int) -> None:
        """The engine has evicted what it did not hit, even if the model was a step behind and still has it."""
        for node in path:
            kept_until = 0 if node.refs else node.start + self._pools[_REAL].holds(node)
            if (count := min(kept_until, hittable) - max(hit, node.start)) > 0:
                self._count_evictions(count, time - node.freed_at)

    def _count_evictions(self, blocks: int, age: int) -> None:
        pages = blocks * self._size // self._page
        if self._eviction != "leaves":  # else the engine counts them, and only their age is ours
            self._totals.evictions[""] += pages
        self._observer.blocks_evicted(self._scheduler.engine, pages, age)

    def _look_up(
        self, path: Sequence[Node], seen: int, order: int, prompt: int, limit: int, event: events.RequestAdmitted
    ) -> tuple[Counter[str], list[int]]:
        """The missed tokens by cause, and the blocks that each pool would have hit, of the first `limit` tokens."""
        size, held = self._size, (event.cached_tokens - event.loaded_tokens) // self._size
        known, most = path[-1].end if path else 0, (prompt - 1) // size  # the last token is always computed
        reach = [0, *[held] * (len(self._pools) - 1)]
        stretches: list[tuple[int, str]] = []  # each cause, up to this block
        for node in path:
            stretches += self._causes(node)
            for at, pool in enumerate(self._pools):
                was_in = at == _HALF or node.was_in >> at & 1
                if node.start <= reach[at]:
                    reach[at] = max(
                        reach[at], node.start + (len(node.digests) * was_in if node.refs else pool.holds(node))
                    )
        if seen > known:
            stretches.append((seen, RESET if order < self._reset_order else EVICTED if self._eviction else OTHER))
            reach = [
                max(seen, each) if each >= known and order >= pool.oldest else each
                for each, pool in zip(reach, self._pools, strict=True)
            ]
        misses, at = Counter[str](), event.cached_tokens
        page, hittable = self._page, (prompt - 1) // self._page * self._page
        ends = [(min(end * size, hittable), cause) for end, cause in stretches]
        if page > 1:
            ends += [(prompt // page * page * (seen <= most), NEW), (prompt, PARTIAL_BLOCK)]
        is_all_seen = seen > most or (page < size and at == hittable)
        ends.append((prompt, PARTIAL_BLOCK if is_all_seen else NEW))
        if limit < prompt - 1:
            ends = [*((min(end, limit // page * page), cause) for end, cause in ends), (prompt, OTHER)]
        for end, cause in ends:
            if end > at:
                misses[cause], at = misses[cause] + end - at, end
        if next(iter(misses), None) == OTHER:  # no size of pool would have helped
            reach[_REAL:] = [held] * len(reach[_REAL:])
        reach[_HALF], reach[_REAL] = min(reach[_HALF], held), held
        return misses, [min(each, max(limit // size, held)) for each in reach]

    def _causes(self, node: Node) -> list[tuple[int, str]]:
        if node.refs:
            maker = self._scheduler.requests.get(node.maker or "")
            return [(node.end, IN_FLIGHT if maker is not None and maker.phase.name == "prefill" else OTHER)]
        if node.order < self._reset_order:
            return [(node.end, RESET)]
        if self._eviction is None:
            return [(node.end, OTHER)]
        if self._eviction == "leaves":
            return [(node.end, EVICTED if self._has_been_full else OTHER)]
        # Running requests can have evicted it in this very step, which the pool does not show yet.
        gauge = self._cache.pools.get("device")
        is_full = gauge is not None and gauge.free < self._allocated + self._batch_size
        safe = self._pools[_REAL].holds(node)
        if is_full:
            safe = 0 if self._eviction == "all" else min(safe, self._pools[_HALF].holds(node))
        return [(node.start + safe, OTHER), (node.end, EVICTED)]

    def _count(self, request: Request, event: events.RequestAdmitted, misses: Counter[str], reach: list[int]) -> None:
        totals, on_device = self._totals, event.cached_tokens - event.loaded_tokens
        request.misses = misses
        for cause, tokens in misses.items():
            totals.misses[cause] += tokens
        totals.hits["device"] += on_device
        if event.loaded_tokens:
            totals.hits["host" if "host" in self._cache.tiers else "external"] += event.loaded_tokens
        for factor, blocks in zip(FACTORS, reach, strict=True) if self._eviction is not None else ():
            totals.projected_hits[factor] += on_device if blocks == reach[_REAL] else blocks * self._size

    def _hold(self, chain: _Chain, path: list[Node], id: str, hittable: int) -> None:
        for node in path:
            chain.copies += max(0, self._present_until(node) - max(hittable, node.start))
            self._pin(node, id)
        last = path[-1] if path else self._tree.root
        if len(rest := chain.digests[last.end :]):
            last = self._tree.grow(last, rest, text.name(id))
            last.refs, last.maker = 1, id
        chain.last = last

    def _present_until(self, node: Node) -> int:
        """An engine that flushes its cache also merges equal blocks."""
        return 0 if self._eviction != "lru" else node.end if node.refs else node.start + self._pools[_REAL].holds(node)

    def _pin(self, node: Node, id: str | None) -> None:
        if not node.refs:
            node.was_in = sum(1 << at for at, pool in enumerate(self._pools) if pool.holds(node) == len(node.digests))
            node.maker = id
            self._queue.take(node)
        node.refs += 1

    def _lengthen(self, chain: _Chain, last: Node, more: array[int], user: str) -> Node:
        """By the blocks of its output."""
        for node in self._tree.match(last, more):
            chain.copies += max(0, self._present_until(node) - node.start)
            self._pin(node, None)
            last, more = node, more[len(node.digests) :]
        if more and last.refs == 1 and not last.children and last.parent is not None:
            self._tree.lengthen(last, more, user)
        elif more:
            last = self._tree.grow(last, more, user)
            last.refs = 1
        return last

    def _release(self, last: Node, id: str, computed: int, time: int) -> None:
        node: Node | None = last
        while node is not None and node.parent is not None:
            # What it was the first to ask for, and never got to, has not been seen.
            is_unmade = (
                node.refs == 1 and node.maker == id and not node.was_in and not node.children and computed < node.end
            )
            if is_unmade and computed > node.start:
                self._tree.split(node, computed - node.start)
            parent, node.refs = node.parent, node.refs - 1
            if is_unmade:
                self._tree.remove(node)
            elif not node.refs:
                node.maker = None
                self._queue.append(node, time)
            node = parent
