"""One engine's KV cache: its pools, who holds them, and blocks that outlive their request."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from otel_llm_inference import ids
from otel_llm_inference.exporter import text
from otel_llm_inference.exporter.engine import Engine
from otel_llm_inference.exporter.metrics import Metrics, Reading
from otel_llm_inference.exporter.spans import Spans
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal import events
from otel_llm_inference.schema import attr, metric, registry, span

# A connector that sends a finished request's blocks elsewhere holds them for a moment by design.
SUSPECT_AFTER_NS = 5_000_000_000
_DEVICE, _SHARED, _HOST = range(3)


@dataclass
class _Retained:
    since: int
    blocks: int
    request_trace: SpanIds | None
    announced: bool = False


class Cache:
    def __init__(self, engine: Engine, top_requests: int, spans: Spans, metrics: Metrics) -> None:
        self._engine = engine
        self._top_requests = top_requests
        self._spans = spans
        self.pools: dict[str, events.PoolChanged] = {}
        self._holders: dict[str, Sequence[int]] = {}
        self._retained: dict[str, _Retained] = {}
        self._now = 0
        self.bytes: events.CacheBytesChanged | None = None
        self._metrics = metrics
        self._moved = events.BlocksMoved(engine.key, 0, 0)
        metrics.observe(self._observe)

    def pool_changed(self, fact: events.PoolChanged) -> None:
        self.pools[fact.tier] = fact
        self._engine.tiers.add(fact.tier)

    def blocks_moved(self, fact: events.BlocksMoved) -> None:
        before, self._moved = self._moved, fact
        for direction in registry.ATTRIBUTES[attr.DIRECTION].values:
            blocks = max(0, getattr(fact, direction) - getattr(before, direction))
            self._metrics.add(metric.KV_IO, self._engine.labelled((attr.DIRECTION, direction)), blocks)

    def holding_changed(self, request: str, blocks: Sequence[int], time: int) -> None:
        if retained := self._retained.get(request):
            if blocks[_DEVICE]:
                retained.blocks = blocks[_DEVICE]
            else:
                self._release(request, time)
        elif blocks[_DEVICE] or blocks[_HOST]:
            self._holders[request] = blocks
        else:
            self._holders.pop(request, None)

    def request_queued(self, request: str, time: int) -> None:
        if request in self._retained:
            self._release(request, time)

    def request_finished(self, request: str, trace: SpanIds | None, time: int) -> None:
        blocks = self._holders.pop(request, None)
        if blocks and blocks[_DEVICE]:
            self._retained[request] = _Retained(time, blocks[_DEVICE], trace)

    def keep_only(self, alive: set[str]) -> None:
        self._holders = {request: held for request, held in self._holders.items() if request in alive}
        self._retained = {request: held for request, held in self._retained.items() if request in alive}

    def tick(self, time: int) -> None:
        self._now = time
        for request, retained in self._retained.items():
            if not retained.announced and time - retained.since > SUSPECT_AFTER_NS:
                retained.announced = True
                self._send_retained(request, retained, time, released=False)

    def _release(self, request: str, time: int) -> None:
        retained = self._retained.pop(request)
        if time - retained.since > SUSPECT_AFTER_NS:
            self._send_retained(request, retained, time, released=True)

    def _send_retained(self, request: str, retained: _Retained, time: int, released: bool) -> None:
        attributes: events.Attributes = {
            **self._engine.attributes,
            attr.REQUEST_ID: text.name(request),
            attr.KV_BLOCKS: retained.blocks,
            attr.RETENTION_ENDED: released,
        }
        links = [retained.request_trace] if retained.request_trace else []
        self._spans.send(span.KV_CACHE_RETAINED, ids.new_trace(), None, retained.since, time, attributes, links=links)

    def _observe(self) -> Iterator[Reading]:
        if self._engine.is_replaced:
            return
        for tier, size in (("device", self.bytes.device), ("host", self.bytes.host)) if self.bytes else ():
            if isinstance(size, int):
                yield metric.KV_MEMORY_USAGE, self._engine.labelled((attr.TIER, tier), (attr.KV_STATE, "active")), size
        if not self.pools:
            if self._holders:  # an engine may show who holds blocks, and not its pool
                yield from self._observe_holders()
            return
        labels = self._engine.labels
        for pool in self.pools.values():
            yield from self._observe_pool(pool)
        yield from self._observe_holders()
        yield metric.KV_SHARED, labels, sum(held[_SHARED] for held in self._holders.values())
        yield metric.KV_RETAINED, labels, sum(each.blocks for each in self._retained.values())
        oldest = min((each.since for each in self._retained.values()), default=self._now)
        yield metric.KV_RETAINED_AGE, labels, max(0, self._now - oldest) / 1e9

    def _observe_pool(self, pool: events.PoolChanged) -> Iterator[Reading]:
        tier = self._engine.labelled((attr.TIER, pool.tier))
        states = {state: getattr(pool, state) for state in registry.ATTRIBUTES[attr.KV_STATE].values}
        units = [(metric.KV_USAGE, metric.KV_LIMIT, 1)]
        if self._engine.block_bytes:
            units.append((metric.KV_MEMORY_USAGE, metric.KV_MEMORY_LIMIT, self._engine.block_bytes))
        for usage, limit, size in units:
            yield limit, tier, sum(states.values()) * size
            for state, blocks in states.items():
                yield usage, (*tier, (attr.KV_STATE, state)), blocks * size
        if pool.fill is not None:
            yield metric.KV_FILL, tier, pool.fill

    def _observe_holders(self) -> Iterator[Reading]:
        holders = self._holders
        named = (request for request in holders if request != attr.OTHER)
        largest = heapq.nlargest(self._top_requests, named, key=lambda id: holders[id][_DEVICE] + holders[id][_HOST])
        for tier in self.pools or ["device"]:
            column = _DEVICE if tier == "device" else _HOST
            series = {text.name(request): holders[request][column] for request in largest}
            series[attr.OTHER] = sum(held[column] for held in holders.values()) - sum(series.values())
            for request, blocks in series.items():
                labels = self._engine.labelled((attr.TIER, tier), (attr.REQUEST_ID, request))
                yield metric.KV_REQUEST_USAGE, labels, blocks
