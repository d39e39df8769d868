"""Which requests hold which blocks of one pool."""

from collections.abc import Iterable


class BlockLedger:
    """The holders of one pool's blocks."""

    def __init__(self, changed: set[str]) -> None:
        """Requests whose counts change are added to `changed`."""
        self.held: dict[str, set[int]] = {}
        self.shared: dict[str, int] = {}  # how many of a request's blocks another request also holds
        self.in_use: dict[int, str] = {}  # block -> one of its holders
        self._sharers: dict[int, set[str]] = {}  # only for blocks with several holders
        self._changed = changed

    def replace(self, request: str, blocks: set[int]) -> None:
        if before := self.held.get(request):
            if not before <= blocks:
                self.remove(request, before - blocks)
            blocks = blocks - before
        if blocks:
            self.add(request, blocks)

    def add(self, request: str, blocks: Iterable[int], null: int | None = None) -> None:
        in_use, held = self.in_use, self.held.get(request) or set()
        for block in blocks:
            if block == null or block in held:
                continue
            held.add(block)
            if (holder := in_use.setdefault(block, request)) != request:
                if block not in self._sharers:
                    self._sharers[block] = {holder}
                    self._count_shared(holder, 1)
                self._sharers[block].add(request)
                self._count_shared(request, 1)
        if held:
            self.held[request] = held
            self._changed.add(request)

    def remove(self, request: str, blocks: Iterable[int]) -> None:
        if (held := self.held.get(request)) is None:
            return
        gone = held.intersection(blocks)
        held -= gone
        for block in gone:
            if (others := self._sharers.get(block)) is None:
                del self.in_use[block]
                continue
            others.remove(request)
            self._count_shared(request, -1)
            self.in_use[block] = next(iter(others))
            if len(others) == 1:
                self._count_shared(self._sharers.pop(block).pop(), -1)
        if not held:
            del self.held[request]
            self.shared.pop(request, None)
        self._changed.add(request)

    def _count_shared(self, request: str, change: int) -> None:
        self.shared[request] = self.shared.get(request, 0) + change
        self._changed.add(request)
