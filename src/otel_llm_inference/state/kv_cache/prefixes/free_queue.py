"""Cached blocks that no request holds, in the order of eviction, and how far pools of several sizes have evicted."""

from bisect import bisect_left, bisect_right

from otel_llm_inference.state.kv_cache.prefixes.tree import Node


class Pool:
    """A pool of one size. It has the free blocks from number `oldest` on."""

    __slots__ = ("blocks", "factor", "forgotten", "oldest")

    def __init__(self, factor: float) -> None:
        self.factor = factor
        self.oldest = self.blocks = 0
        self.forgotten = 0  # of those blocks, the ones that the tree no longer has

    def holds(self, node: Node) -> int:
        """How many of a free node's blocks, from its first."""
        return min(len(node.digests), max(0, node.order + len(node.digests) - self.oldest))


class FreeQueue:
    """The cached blocks that no request holds, in the order of eviction. One queue serves every size of pool."""

    def __init__(self, pools: list[Pool]) -> None:
        self.pools = pools
        self.next_order = 0
        self._orders: list[int] = []
        self._nodes: list[Node | None] = []  # none where one has been taken out
        self._first = self._holes = 0
        self._forgotten_until = self._forgotten_at = 0  # the order and the time of the last

    def __len__(self) -> int:
        return len(self._nodes) - self._holes

    def append(self, node: Node, time: int) -> None:
        node.order, node.freed_at = self.next_order, time
        self._orders.append(node.order)
        self._nodes.append(node)
        self.next_order += len(node.digests)
        for pool in self.pools:
            pool.blocks += len(node.digests)

    def take(self, node: Node) -> None:
        """It may be the beginning of one that has just been split, which has no place of its own."""
        for pool in self.pools:
            pool.blocks -= pool.holds(node)
        if (at := bisect_left(self._orders, node.order)) < len(self._nodes) and self._nodes[at] is node:
            self._make_hole(at)

    def forget_oldest(self) -> Node:
        while (node := self._nodes[self._first]) is None:
            self._first += 1
        for pool in self.pools:
            pool.forgotten += pool.holds(node)
        self._forgotten_until, self._forgotten_at = node.order + len(node.digests), node.freed_at
        self._make_hole(self._first)
        return node

    def take_forgotten(self, order: int, blocks: int) -> None:
        for pool in self.pools:
            if order >= pool.oldest:
                taken = min(blocks, pool.forgotten)
                pool.blocks, pool.forgotten = pool.blocks - taken, pool.forgotten - taken

    def evict(self, pool: Pool, most: int) -> list[tuple[int, int]]:
        """Down to so many blocks. It gives each batch's size, and when that was freed."""
        evicted = []
        if pool.forgotten and (count := min(pool.blocks - most, pool.forgotten)) > 0:
            pool.oldest += (self._forgotten_until - pool.oldest) * count // pool.forgotten  # as if evenly spread
            pool.blocks, pool.forgotten = pool.blocks - count, pool.forgotten - count
            evicted.append((count, self._forgotten_at))
        at = max(self._first, bisect_right(self._orders, pool.oldest) - 1)
        while pool.blocks > most and at < len(self._nodes):
            if (node := self._nodes[at]) is not None and (count := min(pool.blocks - most, pool.holds(node))):
                pool.oldest, pool.blocks = max(pool.oldest, node.order) + count, pool.blocks - count
                evicted.append((count, node.freed_at))
            at += 1
        return evicted

    def empty(self, pool: Pool) -> None:
        pool.oldest, pool.blocks, pool.forgotten = self.next_order, 0, 0

    def _make_hole(self, at: int) -> None:
        self._nodes[at], self._holes = None, self._holes + 1
        if self._holes > 1024 and 2 * self._holes > len(self._nodes):
            kept = [node for node in self._nodes if node is not None]
            self._nodes, self._orders, self._first, self._holes = [*kept], [node.order for node in kept], 0, 0
