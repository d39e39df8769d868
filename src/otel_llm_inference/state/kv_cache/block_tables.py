"""Follows an engine's block tables, and counts each request's blocks on each tier."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from otel_llm_inference.journal.events import BlockPool, BlocksChanged, BlockTable, BlockTablesDescribed
from otel_llm_inference.state.kv_cache.ledger import BlockLedger
from otel_llm_inference.state.requests.occupancy import Holding


class BlockTables:
    """A copy of an engine's block tables, with a ledger for each pool."""

    def __init__(self, described: BlockTablesDescribed) -> None:
        self._changed: set[str] = set()
        self._pools: list[tuple[BlockPool, BlockLedger]] = []
        self._on_host: dict[str, int] = {}
        self._tokens: dict[str, int] = {}
        self.unlisted: dict[str, Counter[int]] = {}  # a request's blocks in each pool whose ids have yet to come
        self.to_host = self.to_device = 0  # counted for a host pool that the engine does not count
        self.describe(described)

    def describe(self, described: BlockTablesDescribed) -> None:
        """An engine may change its pools' sizes while requests hold blocks."""
        self.described = described
        ledgers = [ledger for _, ledger in self._pools] + [BlockLedger(self._changed) for _ in described.pools]
        self._pools = list(zip(described.pools, ledgers, strict=False))
        self._counts = [(pool.tier == "device", pool.weight, each.held, each.shared) for pool, each in self._pools]
        self._counted_groups = [(at, pool) for at, pool in enumerate(described.groups) if pool is not None]
        self._groups = [
            (pool, ledger, [at for at, each in enumerate(described.groups) if each == number])
            for number, (pool, ledger) in enumerate(self._pools)
        ]

    def in_use(self, tier: str) -> int:
        """Unlisted blocks are left out, since any of them may be shared."""
        return sum([len(ledger.in_use) * pool.weight for pool, ledger in self._pools if pool.tier == tier])

    def empty_pages(self) -> float:
        size = self.described.page_tokens
        return sum(-tokens % size for tokens in self._tokens.values()) / size

    def decoded(self, batch: Iterable[str], prefills: Container[str]) -> Mapping[str, Holding]:
        """Return the holdings that have gained a page."""
        tokens, size, holdings = self._tokens, self.described.page_tokens, {}
        for request in batch:
            if request not in prefills and (before := tokens.get(request)):
                tokens[request] = before + 1
                if not before % size:
                    holdings[request] = before // size + 1, 0, self._on_host.get(request, 0)
        return holdings

    def apply(self, event: BlocksChanged) -> Mapping[str, Holding]:
        """Return the holdings that may have changed."""
        self._change_tables(event)
        if event.sizes or event.listed:
            self._change_long_tables(event)
        if event.on_host:
            self._changed.update(event.on_host)
            self._on_host = {request: count for request, count in {**self._on_host, **event.on_host}.items() if count}
        holdings = dict(event.counts) if event.counts else {}
        self._count_changed(holdings)
        for request, tokens in event.tokens.items():
            holdings[request] = -(-tokens // self.described.page_tokens), 0, self._on_host.get(request, 0)
            self._tokens[request] = tokens
            if not tokens:
                del self._tokens[request]
        return holdings

    def _change_tables(self, event: BlocksChanged) -> None:
        null = self.described.null_block
        for request, blocks in event.freed:
            ledger = self._pools[0][1]
            if request in self.unlisted:
                self._reduce_unlisted(request, 0, len({*blocks} - ledger.held.get(request, set()) - {null}))
            ledger.remove(request, blocks)
        for request, table in event.grown.items():
            for group, pool in self._counted_groups:
                self._pools[pool][1].add(request, table[group], null)
        for request, table in event.tables.items():
            self._replace(request, table)

    def _change_long_tables(self, event: BlocksChanged) -> None:
        for request, sizes in event.sizes.items():
            self._resize(request, sizes)
        for request, table in event.listed.items():
            self._list(request, table)

    def _count_changed(self, holdings: dict[str, Holding]) -> None:
        while self._changed:
            request = self._changed.pop()
            device, shared, host = 0, 0, self._on_host.get(request, 0)
            for is_device, weight, held, shared_by in self._counts:
                if request not in held:
                    continue
                if is_device:
                    device, shared = device + len(held[request]) * weight, shared + shared_by.get(request, 0) * weight
                else:
                    host += len(held[request]) * weight
            if request in self.unlisted:
                for pool, count in self.unlisted[request].items():
                    is_device, weight, *_ = self._counts[pool]
                    device, host = (device + count * weight, host) if is_device else (device, host + count * weight)
            holdings[request] = device, shared, host

    def _replace(self, request: str, table: BlockTable) -> None:
        is_on_device, unlisted = False, self.unlisted.pop(request, None)
        if unlisted:
            self._changed.add(request)
        for number, (pool, ledger, groups) in enumerate(self._groups):
            blocks: set[int] = set()
            for group in groups if table else ():
                blocks.update(table[group])
            blocks.discard(self.described.null_block)
            if pool.tier == "device":
                is_on_device = is_on_device or bool(blocks)
            elif pool.size is not None:
                gained = len(blocks.difference(ledger.in_use)) - (unlisted[number] if unlisted else 0)
                self.to_host += max(0, gained)
                self.to_device += len(ledger.held.get(request, set()) - blocks) + max(0, -gained) if is_on_device else 0
            ledger.replace(request, blocks)

    def _resize(self, request: str, sizes: Sequence[int]) -> None:
        before, unlisted, is_on_device = self.unlisted.pop(request, Counter()), Counter[int](), False
        for number, (pool, ledger, groups) in enumerate(self._groups):
            unlisted[number] = size = sum(sizes[group] for group in groups)
            if pool.tier == "device":
                is_on_device = is_on_device or size > 0
            elif pool.size is not None:
                gained = size - before[number] - len(ledger.held.get(request, ()))
                self.to_host += max(0, gained)
                self.to_device += max(0, -gained) if is_on_device else 0
            ledger.replace(request, set())
        if unlisted.total():
            self.unlisted[request] = +unlisted
        self._changed.add(request)

    def _list(self, request: str, table: BlockTable) -> None:
        for group, pool in self._counted_groups:
            if request in self.unlisted:
                ledger = self._pools[pool][1]
                before = len(ledger.held.get(request, ()))
                ledger.add(request, table[group], self.described.null_block)
                self._reduce_unlisted(request, pool, len(ledger.held.get(request, ())) - before)

    def _reduce_unlisted(self, request: str, pool: int, count: int) -> None:
        self.unlisted[request] -= Counter({pool: count})
        if not self.unlisted[request]:
            del self.unlisted[request]
        self._changed.add(request)
