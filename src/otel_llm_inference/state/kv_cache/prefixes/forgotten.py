"""A sample of the blocks that the tree has had to forget. Those with the lowest digests are kept."""

from array import array
from itertools import compress, count, islice

from otel_llm_inference.journal.events import DIGEST_BITS
from otel_llm_inference.state.kv_cache.prefixes.tree import Node

MAX_KEPT = 1 << 17
MAX_WEIGHT = 1024  # past that, the oldest go


class Forgotten:
    """A sample of the digests that the model has had to let go, by which a repeat is still recognised."""

    def __init__(self) -> None:
        self.weight = 1  # how many blocks each stands for
        self._orders: dict[int, int] = {}  # by digest
        self._owed = self._last_order = 0

    def add(self, node: Node) -> None:
        digests = node.digests[::-1]
        self._orders.update(compress(zip(digests, count(node.order)), map(self._limit.__gt__, digests)))
        while len(self._orders) > MAX_KEPT:
            if self.weight == MAX_WEIGHT:
                self._orders = dict(islice(self._orders.items(), MAX_KEPT // 4, None))
            else:
                self.weight *= 2
                limit = self._limit
                self._orders = {digest: order for digest, order in self._orders.items() if digest < limit}

    def take(self, digests: "array[int]") -> tuple[int, int]:
        """An estimate of how many of these, from the first, were seen, and the last one's order of eviction.

        What a sampled block stands for beyond this request is owed to later ones that may have been seen too.
        """
        if not self._orders and not self._owed:
            return 0, 0
        least, most = 0, len(digests)
        for at in compress(count(), map(self._limit.__gt__, digests)):
            if (order := self._orders.pop(digests[at], None)) is None:
                most = at
                break
            least, self._owed, self._last_order = at + 1, self._owed + self.weight, order
        seen = max(least, min(most, self._owed))
        self._owed -= seen
        return seen, self._last_order

    @property
    def _limit(self) -> int:
        return (1 << DIGEST_BITS) // self.weight
