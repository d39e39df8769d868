"""Follows each request's blocks through the model, and gives every prompt token that missed a cause."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence

from otel_llm_inference import text
from otel_llm_inference.journal import events
from otel_llm_inference.state.kv_cache.cache import Cache, CacheObserver
from otel_llm_inference.state.kv_cache.prefixes.checkpoints import Checkpoints
from otel_llm_inference.state.kv_cache.prefixes.eviction import FACTORS, REAL, Eviction
from otel_llm_inference.state.kv_cache.prefixes.forgotten import Forgotten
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

MAX_NODES, MAX_BLOCKS = 1 << 16, 1 << 21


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
        self._scheduler, self._cache, self._totals = scheduler, cache, totals
        self._size = described.block_tokens
        self._batch_size = 0  # of the last step scheduled
        self._page = described.page_tokens or self._size
        self._tails = 0  # cached tokens past their requests' last digests, which take room all the same
        self._tree, self._forgotten = Tree(), Forgotten()
        self.eviction = Eviction(described, cache, totals, observer)
        self._real = self.eviction.pools[REAL]
        self._chains: dict[str, _Chain] = {}
        self._splitter = Splitter(self._size, self._page)
        self._checkpoints = Checkpoints(described, described.checkpoint) if described.checkpoint else None
        totals.misses.update(dict.fromkeys(USUAL_CAUSES, 0))
        totals.hits["device"] += 0
        if self.eviction.policy is not None:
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
            kept = (0 if self._is_in_flight(node) else shared) if node.refs else self.eviction.kept_blocks(node)
            blocks += min(kept, shared)
            if kept < shared:
                break
        return blocks

    def admitted(
        self, request: Request, event: events.RequestAdmitted, batch_size: int, elsewhere: int, time: int
    ) -> None:
        """`elsewhere` is how many of its blocks another engine has cached."""
        is_first, self._batch_size = request.first_step is None and request.half != "decode", batch_size
        self.eviction.settle(time)
        chain, prompt = self._chains.get(request.id), request.prompt_tokens or 0
        held, misses = (
            (event.cached_tokens - event.loaded_tokens) // self._size,
            Counter({OTHER: prompt - event.cached_tokens}),
        )
        reach = [held] * len(self.eviction.pools)
        allocated, unheld = prompt // self._size + 1 - held, self._real.blocks
        if chain is not None and chain.last is None:
            path = self._tree.match(self._tree.root, chain.digests)
            known = path[-1].end if path else 0
            limit = prompt - 1 if chain.hit_limit is None else min(prompt - 1, chain.hit_limit)
            seen, order = self._forgotten.take(chain.digests[known:])
            self.eviction.queue.take_forgotten(order, max(seen, held - known))
            if is_first and len(chain.digests) >= (prompt - 1) // self._size:
                request.prefix_tokens, request.prefix_id = known * self._size, path[-1].user if path else None
                stretches = self._look_up(chain, path, known + seen, order, event)
                asked = Prompt(text.name(request.id), prompt, chain.digests, chain.samples)
                misses, request.divergence = self._splitter.split(
                    asked, stretches, elsewhere, event.cached_tokens, limit
                )
                reach = self.eviction.reach(path, known + seen, order, held)
                reach = [min(each, max(limit // self._size, held)) for each in reach]
                if next(iter(misses), None) == OTHER:  # no size of pool would have helped
                    reach[REAL:] = [held] * len(reach[REAL:])
                if (misses[EVICTED] or misses[OTHER_ENGINE]) and self.eviction.policy == "lru":
                    self.eviction.count_missed(path, held, limit // self._size, time)
            if self._checkpoints is not None:
                self._checkpoints.admitted(chain.digests, prompt, chain.matched_tokens)
            self._hold(chain, path, request.id, limit // self._size)
        self.eviction.admitted(allocated, min(held, unheld - self._real.blocks))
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
            self.eviction.queue.append(Node(None, 0, array("q", bytes(8 * chain.copies))), time)
        chain.last, chain.copies = None, 0
        self._release(last, id, computed, time)
        while self.eviction.queue and (
            self._tree.blocks > MAX_BLOCKS or max(self._tree.nodes, len(self.eviction.queue)) > MAX_NODES
        ):
            if (oldest := self.eviction.queue.forget_oldest()).parent is not None:
                self._tree.remove(oldest)
                self._forgotten.add(oldest)

    def evicted(self, pages: int) -> None:
        self._totals.evictions[""] += pages

    def _look_up(
        self, chain: _Chain, path: Sequence[Node], seen: int, order: int, event: events.RequestAdmitted
    ) -> list[Stretch]:
        """Why each block that has been seen would not be hit. `order` is that of the last, if it has been forgotten."""
        known, stretches = path[-1].end if path else 0, []
        of_hybrid: list[Stretch] = []
        if self._checkpoints is not None:
            hit, has_been_full = event.cached_tokens // self._size, self.eviction.has_been_full
            of_hybrid = self._checkpoints.causes(chain.digests, hit, known, chain.matched_tokens, has_been_full)
        for node in path:
            causes = self._causes(node)
            if of_hybrid and causes == [(node.end, OTHER)]:
                causes = [(min(end, node.end), cause) for end, cause in of_hybrid]
            stretches += causes
        if seen > known:
            is_evicted = self.eviction.policy or (self._checkpoints and self.eviction.has_been_full)
            cause = RESET if self.eviction.was_reset_after(order) else EVICTED if is_evicted else OTHER
            stretches.append((seen, cause))
        return stretches

    def _is_in_flight(self, node: Node) -> bool:
        maker = self._scheduler.requests.get(node.maker or "")
        return maker is not None and maker.phase.name == "prefill"

    def _causes(self, node: Node) -> list[Stretch]:
        if node.refs:
            return [(node.end, IN_FLIGHT if self._is_in_flight(node) else OTHER)]
        return self.eviction.causes(node, self._batch_size)

    def _count(self, request: Request, event: events.RequestAdmitted, misses: Counter[str], reach: list[int]) -> None:
        totals, on_device = self._totals, event.cached_tokens - event.loaded_tokens
        request.misses = misses
        for cause, tokens in misses.items():
            totals.misses[cause] += tokens
        totals.hits["device"] += on_device
        if event.loaded_tokens:
            totals.hits["host" if "host" in self._cache.tiers else "external"] += event.loaded_tokens
        for factor, blocks in zip(FACTORS, reach, strict=True) if self.eviction.policy is not None else ():
            totals.projected_hits[factor] += on_device if blocks == reach[REAL] else blocks * self._size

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
        return 0 if self.eviction.policy != "lru" else node.end if node.refs else node.start + self._real.holds(node)

    def _pin(self, node: Node, id: str | None) -> None:
        if not node.refs:
            node.was_in = sum(
                1 << at for at, pool in enumerate(self.eviction.pools) if pool.holds(node) == len(node.digests)
            )
            node.maker = id
            self.eviction.queue.take(node)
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
                self.eviction.queue.append(node, time)
            node = parent
