"""Which requests hold which blocks, kept up to date from changes so that a step need not count them all."""

from collections.abc import Collection, Mapping


class BlockLedger:
    def __init__(self) -> None:
        self.held: dict[str, set[int]] = {}
        self.in_use: dict[int, str] = {}  # block -> one of its holders
        self.changed_requests: set[str] = set()
        self.changed_blocks: set[int] = set()
        self._sharers: dict[int, set[str]] = {}  # only for blocks with several holders
        self._shared_counts: dict[str, int] = {}

    def counts(self, request: str) -> tuple[int, int]:
        """Its blocks, and how many of them another request also holds."""
        return len(self.held.get(request, ())), self._shared_counts.get(request, 0)

    def take_changes(self, on_host: Mapping[str, int]) -> dict[str, tuple[int, int, int]]:
        """The `counts` and host blocks of each request that has changed since the last call."""
        changes, held, shared = {}, self.held, self._shared_counts
        for request in self.changed_requests:
            changes[request] = len(held.get(request, ())), shared.get(request, 0), on_host.get(request, 0)
        self.changed_requests.clear()
        return changes

    def holders(self, block: int) -> Collection[str]:
        return self._sharers.get(block) or ((self.in_use[block],) if block in self.in_use else ())

    def restate(self, request: str, blocks: set[int]) -> None:
        before = self.held.setdefault(request, set())
        if before:
            self._take_from(request, before - blocks)
            blocks = blocks - before
        self.grow(request, blocks)

    def release(self, request: str) -> None:
        if request in self.held:
            self._let_go(request, self.held.pop(request))
            self._shared_counts.pop(request, None)

    def add(self, request: str, block: int) -> None:
        """`grow` for one block, which it may hold already. This runs in every step, so it builds no set."""
        if block not in self.in_use:
            self.in_use[block] = request
            self.held[request].add(block)
            self.changed_blocks.add(block)
            self.changed_requests.add(request)
        elif block not in self.held[request]:
            self.grow(request, {block})

    def drop(self, request: str, block: int) -> None:
        self._take_from(request, {block})

    def grow(self, request: str, blocks: set[int]) -> None:
        """The request gains blocks that it did not hold."""
        if not blocks:
            return
        for block in self.in_use.keys() & blocks:
            if block not in self._sharers:
                self._sharers[block] = {self.in_use[block]}
                self._count_shared(self.in_use[block], 1)
            self._sharers[block].add(request)
            self._count_shared(request, 1)
        self.in_use.update(dict.fromkeys(blocks, request))
        self.held[request] |= blocks
        self.changed_blocks |= blocks
        self.changed_requests.add(request)

    def _take_from(self, request: str, blocks: set[int]) -> None:
        self.held[request] -= blocks
        self._let_go(request, blocks)

    def _let_go(self, request: str, blocks: set[int]) -> None:
        if not blocks:
            return
        for block in blocks:
            others = self._sharers.get(block)
            if others is None:
                del self.in_use[block]
                continue
            others.remove(request)
            self._count_shared(request, -1)
            self.in_use[block] = next(iter(others))
            if len(others) == 1:
                self._count_shared(self._sharers.pop(block).pop(), -1)
        self.changed_blocks |= blocks
        self.changed_requests.add(request)

    def _count_shared(self, request: str, change: int) -> None:
        self._shared_counts[request] = self._shared_counts.get(request, 0) + change
        self.changed_requests.add(request)
