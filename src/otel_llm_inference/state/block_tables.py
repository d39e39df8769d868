"""Follows an engine's block tables, and counts each request's blocks on each tier."""

from collections.abc import Container, Iterable, Mapping

from otel_llm_inference.journal.events import BlockPool, BlocksChanged, BlockTable, BlockTablesDescribed
from otel_llm_inference.state.ledger import BlockLedger

Holding = tuple[int, int, int]  # device, shared and host blocks


class BlockTables:
    def __init__(self, described: BlockTablesDescribed) -> None:
        self._changed: set[str] = set()
        self._pools: list[tuple[BlockPool, BlockLedger]] = []
        self._on_host: dict[str, int] = {}
        self._tokens: dict[str, int] = {}
        self.to_host = self.to_device = 0  # counted for a host pool that the engine does not count
        self.describe(described)

    def describe(self, described: BlockTablesDescribed) -> None:
        """An engine may change its pools' sizes while requests hold blocks."""
        self.described = described
        ledgers = [ledger for _, ledger in self._pools] + [BlockLedger(self._changed) for _ in described.pools]
        self._pools = list(zip(described.pools, ledgers, strict=False))
        self._counts = [(pool.tier == "device", pool.weight, each.held, each.shared) for pool, each in self._pools]
        self._counted_groups = [(at, ledgers[pool]) for at, pool in enumerate(described.groups) if pool is not None]
        self._groups = [
            (pool, ledger, [at for at, each in enumerate(described.groups) if each == number])
            for number, (pool, ledger) in enumerate(self._pools)
        ]

    def in_use(self, tier: str) -> int:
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
        changed, null = self._changed, self.described.null_block
        for request, blocks in event.freed:
            self._pools[0][1].remove(request, blocks)
        if event.grown:
            for request, table in event.grown.items():
                for group, ledger in self._counted_groups:
                    ledger.add(request, table[group], null)
        if event.tables:
            for request, table in event.tables.items():
                self._replace(request, table)
        if event.on_host:
            changed.update(event.on_host)
            self._on_host = {request: count for request, count in {**self._on_host, **event.on_host}.items() if count}
        holdings = dict(event.counts) if event.counts else {}
        while changed:
            request = changed.pop()
            device, shared, host = 0, 0, self._on_host.get(request, 0)
            for is_device, weight, held, shared_by in self._counts:
                if request not in held:
                    continue
                if is_device:
                    device, shared = device + len(held[request]) * weight, shared + shared_by.get(request, 0) * weight
                else:
                    host += len(held[request]) * weight
            holdings[request] = device, shared, host
        for request, tokens in event.tokens.items():
            holdings[request] = -(-tokens // self.described.page_tokens), 0, self._on_host.get(request, 0)
            self._tokens[request] = tokens
            if not tokens:
                del self._tokens[request]
        return holdings

    def _replace(self, request: str, table: BlockTable) -> None:
        is_on_device = False
        for pool, ledger, groups in self._groups:
            blocks: set[int] = set()
            for group in groups if table else ():
                blocks.update(table[group])
            blocks.discard(self.described.null_block)
            if pool.tier == "device":
                is_on_device = is_on_device or bool(blocks)
            elif pool.size is not None:
                self.to_host += len(blocks.difference(ledger.in_use))
                self.to_device += len(ledger.held.get(request, set()) - blocks) if is_on_device else 0
            ledger.replace(request, blocks)
