"""One tier of the KV cache of an engine that describes itself."""

from collections import Counter
from collections.abc import Iterable


class Pool:
    """Block numbers are only names: engines count from 0, from 1, or on from another tier's."""

    def __init__(self) -> None:
        self.declared: int | None = None
        self._holders: Counter[int] = Counter()

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def size(self) -> int:
        """A pool that was made smaller is so only once its blocks have been given up."""
        return max(self.declared or 0, len(self._holders))

    def in_use_after(self, gained: set[int], lost: set[int]) -> int:
        holders = self._holders
        return len(holders) + sum(each not in holders for each in gained) - sum(holders[each] == 1 for each in lost)

    def change(self, gained: Iterable[int], lost: Iterable[int]) -> None:
        self._holders.update(gained)
        for block in lost:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
