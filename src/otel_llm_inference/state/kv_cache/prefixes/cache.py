"""Follows each request's blocks through the model, and gives every prompt token that missed a cause."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence

from otel_llm_inference import text
from otel_llm_inference.journal import events
from otel_llm_inference.state.kv_cache.cache import Cache, CacheObserver
from otel_llm_inference.state.kv_cache.prefixes.checkpoints import Checkpoints
from otel_llm_inference.state.kv_cache.prefixes.forgotten import Forgotten
from otel_llm_inference.state.kv_cache.prefixes.free_queue import FreeQueue, Pool
from otel_llm_inference.state.kv_cache.prefixes.misses import (
    EVICTED,
    IN_FLIGHT,
    OTHER,
    OTHER_ENGINE,
    RESET,
    USUAL_CAUSES,
    Splitter,
    Stretch,
)
from otel_llm_inference.state.kv_cache.prefixes.repeats import Prompt
from otel_llm_inference.state.kv_cache.prefixes.tree import Node, Tree, walk
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.scheduler import Scheduler
from otel_llm_inference.state.totals import Totals

FACTORS = {"0.5": 0.5, "1": 1, "2": 2, "4": 4, "8": 8, "unlimited": float("inf")}
_HALF, _REAL = 0, 1
MAX_NODES, MAX_BLOCKS = 1 << 16, 1 << 21
NEARLY_FULL = 0.9  # where digests cover several pages, the model is only about as full as the pool
ROOM_PER_BLOCK = 2  # the pool's blocks that one block of tokens is taken to fill, where layers are of several kinds


class _Chain:
    """The digests of one request's blocks, and where it is in the tree."""

    __slots__ = ("copies", "digests", "hit_limit", "last", "matched_tokens", "samples")

    def __init__(self, event: events.BlocksHashed) -> None:
        self.digests, self.samples = array("q", event.digests), event.samples
        self.hit_limit, self.matched_tokens = event.hit_limit, event.matched_tokens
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
        self._splitter = Splitter(self._size, self._page)
        self._checkpoints = Checkpoints(described, described.checkpoint) if described.checkpoint else None
        self._reset_order = 0
        # Blocks that admissions have taken since the pool was last recorded: all, the new ones, and the evicted ones.
        self._taken = self._allocated = self._evicted = 0
        self._is_stale = self._has_been_full = False
        totals.misses.update(dict.fromkeys(USUAL_CAUSES, 0))
        totals.hits["device"] += 0
        if self._eviction is not None:
            totals.projected_hits.update(dict.fromkeys(FACTORS, 0))
            totals.evictions[""] += 0

    def hashed(self, event: events.BlocksHashed) -> None:
        chain = self._chains.get(event.request)
        if chain is None and not event.first and event.request in self._scheduler.requests:
            self._chains[event.request] = _Chain(event)
        elif chain is not None and event.first <= len(chain.digests):
            chain.digests.extend(event.digests[len(chain.digests) - event.first :])

    def digests_of(self, id: str) -> array[int]:
        return chain.digests if (chain := self._chains.get(id)) else array("q")

    def could_replace(self, other: PrefixCache) -> bool:
        """Whether the other's requests could have been sent here. A prefill engine's cannot go to a decode engine."""
        return other is not self and (self._size, self._scheduler.roles) == (other._size, other._scheduler.roles)

    def cached_blocks(self, digests: array[int]) -> int:
        """How many of these, from the first, a request would hit now. It changes nothing."""
        blocks = 0
        for node, shared in walk(self._tree.root, digests):
            kept = min(shared, self._kept_blocks(node))
            blocks += kept
            if kept < shared:
                break
        return blocks

    def _kept_blocks(self, node: Node) -> int:
        if node.refs:
            return 0 if self._is_in_flight(node) else len(node.digests)
        if self._eviction is None and self._has_been_full:
            # In whatever order it evicts, and whatever its other layers take, it has the blocks that it freed last.
            gauge = self._cache.pools["device"]
            if (self._queue.next_order - node.order) * self._size > gauge.cached * self._page / ROOM_PER_BLOCK:
                return 0
        return self._pools[_REAL].holds(node)

    def admitted(
        self, request: Request, event: events.RequestAdmitted, batch_size: int, elsewhere: int, time: int
    ) -> None:
        """`elsewhere` is how many of its blocks another engine has cached."""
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
                stretches = self._look_up(chain, path, known + seen, order, event)
                asked = Prompt(text.name(request.id), prompt, chain.digests, chain.samples)
                misses, request.divergence = self._splitter.split(
                    asked, stretches, elsewhere, event.cached_tokens, limit
                )
                reach = [
                    min(each, max(limit // self._size, held)) for each in self._reach(path, known + seen, order, held)
                ]
                if next(iter(misses), None) == OTHER:  # no size of pool would have helped
                    reach[_REAL:] = [held] * len(reach[_REAL:])
                if (misses[EVICTED] or misses[OTHER_ENGINE]) and self._eviction == "lru":
                    self._count_missed_evictions(path, held, limit // self._size, time)
            if self._checkpoints is not None:
                self._checkpoints.admitted(chain.digests, prompt, chain.matched_tokens)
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
        if self._checkpoints is not None:
            self._checkpoints.left(chain.digests, computed_tokens)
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
        if self._eviction is None and (gauge := self._cache.pools.get("device")) is not None:
            self._has_been_full |= gauge.active + gauge.cached > NEARLY_FULL * (
                gauge.active + gauge.cached + gauge.free
            )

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
        self, chain: _Chain, path: Sequence[Node], seen: int, order: int, event: events.RequestAdmitted
    ) -> list[Stretch]:
        """Why each block that has been seen would not be hit. `order` is that of the last, if it has been forgotten."""
        known, stretches = path[-1].end if path else 0, []
        absent: list[Stretch] = []
        if self._checkpoints is not None:
            hit = event.cached_tokens // self._size
            absent = self._checkpoints.causes(chain.digests, hit, known, chain.matched_tokens, self._has_been_full)
        for node in path:
            causes = self._causes(node)
            is_open = absent and causes == [(node.end, OTHER)]
            stretches += [(min(end, node.end), cause) for end, cause in absent] if is_open else causes
        if seen > known:
            is_evicted = self._eviction or (self._checkpoints and self._has_been_full)
            stretches.append((seen, RESET if order < self._reset_order else EVICTED if is_evicted else OTHER))
        return stretches

    def _reach(self, path: Sequence[Node], seen: int, order: int, held: int) -> list[int]:
        """The blocks that each pool would have hit."""
        known, reach = path[-1].end if path else 0, [0, *[held] * (len(self._pools) - 1)]
        for node in path:
            for at, pool in enumerate(self._pools):
                was_in = at == _HALF or node.was_in >> at & 1
                if node.start <= reach[at]:
                    reach[at] = max(
                        reach[at], node.start + (len(node.digests) * was_in if node.refs else pool.holds(node))
                    )
        if seen > known:
            reach = [
                max(seen, each) if each >= known and order >= pool.oldest else each
                for each, pool in zip(reach, self._pools, strict=True)
            ]
        reach[_HALF], reach[_REAL] = min(reach[_HALF], held), held
        return reach

    def _is_in_flight(self, node: Node) -> bool:
        maker = self._scheduler.requests.get(node.maker or "")
        return maker is not None and maker.phase.name == "prefill"

    def _causes(self, node: Node) -> list[Stretch]:
        if node.refs:
            return [(node.end, IN_FLIGHT if self._is_in_flight(node) else OTHER)]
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
