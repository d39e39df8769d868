"""One engine's KV cache: its pools, who holds them, and blocks that outlive their request."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from otel_llm_inference.journal import events
from otel_llm_inference.state.freezes import Freezes
from otel_llm_inference.state.kv_cache.block_tables import BlockTables
from otel_llm_inference.state.requests.occupancy import Holding
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.scheduler import Scheduler
from otel_llm_inference.state.totals import Totals

NOTHING: Holding = 0, 0, 0
# A connector that sends a finished request's blocks elsewhere holds them for a moment by design.
SUSPECT_AFTER_NS = 5_000_000_000
LEASE_SLACK_NS = 100_000_000  # a connector starts its clock just before we hear of the request's end


@dataclass
class Retained:
    """The blocks that a finished request still holds, under a lease or as a leak."""

    id: str
    request: Request | None
    since: int
    blocks: int
    leased_until: int  # with no lease, when its request ended
    leased_at: int  # when that was last set
    freezes: Freezes
    is_announced: bool = False

    def overdue(self, time: int) -> int:
        """For how long the blocks have outlived their lease. Nobody could read or free them during a freeze."""
        return time - self.leased_until - self.freezes.within(self.leased_at, time)

    def has_expired(self, time: int) -> bool:
        return self.overdue(time) >= -LEASE_SLACK_NS


class CacheObserver:
    """The notices of a KV cache. Each `engine` is an engine's key."""

    def blocks_evicted(self, engine: str, count: int, idle: int) -> None: ...

    def lease_ended(self, engine: str, retained: Retained, time: int) -> None: ...

    def blocks_retained(self, engine: str, retained: Retained, time: int, is_over: bool) -> None:
        """They have outlived their request, or their lease, for long enough to be a leak."""


class Cache:
    """One engine's pools, and the blocks that each request holds in them."""

    def __init__(self, scheduler: Scheduler, totals: Totals, freezes: Freezes, observer: CacheObserver) -> None:
        self._key, self._requests = scheduler.engine, scheduler.requests
        self._totals, self._freezes, self._observer = totals, freezes, observer
        self.holders: dict[str, Holding] = {}
        self.retained: dict[str, Retained] = {}
        self.bytes: events.CacheBytesChanged | None = None  # of a cache with no blocks
        self.block_bytes: int | None = None
        self.tiers: set[str] = set()
        self.miscounts: dict[str, events.PoolMiscounted] = {}
        self._pools: dict[str, events.PoolChanged] = {}
        self._tables = BlockTables(events.BlockTablesDescribed(self._key, [events.BlockPool()], [0]))
        self._moved = 0, 0
        self._fill: float | None = None
        self._measured: events.EmptySlotsMeasured | None = None  # until blocks change

    @property
    def pools(self) -> Mapping[str, events.PoolChanged]:
        pools = dict(self._pools)
        for tier, _, size in self._tables.described.pools:
            if size is not None:
                active = self._in_use(tier)
                pools[tier] = events.PoolChanged(self._key, tier, active, 0, size - active, 0)
        return pools

    @property
    def knows_sharing(self) -> bool:
        """Neither counts of tokens nor the sizes of tables say whose blocks are the same."""
        return not (self._tables.described.page_tokens or self._tables.unlisted)

    def _in_use(self, tier: str) -> int:
        """While some blocks have no ids, only the engine's own count takes each shared block once."""
        if self._tables.unlisted and tier in self._pools:
            return self._pools[tier].active
        return self._tables.in_use(tier)

    @property
    def held_by_live(self) -> int:
        if self._tables.described.page_tokens:
            return self._pools["device"].active if "device" in self._pools else 0
        return max(0, self._in_use("device") - self.held_by_finished)

    @property
    def held_by_finished(self) -> int:
        return sum(each.blocks for each in self.retained.values())

    @property
    def fill(self) -> float | None:
        """How full the device blocks that requests hold were, when that was last measured."""
        if self._tables.described.page_tokens:
            return max(0.0, 1 - self._tables.empty_pages() / held) if (held := self.held_by_live) else None
        return self._fill if self._in_use("device") else None

    def own_blocks(self) -> dict[str, float]:
        """Each holder's device blocks, with those that several hold shared out among them."""
        shared = sum(held[1] for held in self.holders.values())
        distinct = self.held_by_live - sum(held[0] for held in self.holders.values()) + shared
        discount = 1 - min(1, max(0, distinct) / shared) if shared else 0
        live = {id: held[0] - held[1] * discount for id, held in self.holders.items()}
        return live | {id: each.blocks for id, each in self.retained.items()}

    def has_blocks(self, id: str) -> bool:
        return id in self.retained or self.holders.get(id, NOTHING)[0] > 0

    def tables_described(self, event: events.BlockTablesDescribed) -> None:
        self._tables.describe(event)
        for tier, _, size in event.pools:
            if size is not None:
                self.tiers.add(tier)
                if tier == "host":
                    self.blocks_moved(*self._moved)

    def pool_changed(self, event: events.PoolChanged) -> None:
        self._pools[event.tier] = event
        self.tiers.add(event.tier)

    def empty_slots_measured(self, event: events.EmptySlotsMeasured) -> None:
        self._measured = event
        in_use = self._in_use("device")
        self._fill = min(1.0, max(0.0, 1 - event.blocks / in_use)) if in_use else None

    def blocks_moved(self, to_host: int, to_device: int) -> None:
        moved = self._totals.blocks_moved
        moved["to_host"] += max(0, to_host - self._moved[0])
        moved["to_device"] += max(0, to_device - self._moved[1])
        self._moved = to_host, to_device

    def blocks_changed(self, event: events.BlocksChanged, time: int) -> None:
        tables, self._measured = self._tables, None
        self._hold(tables.apply(event), time)
        if tables.to_host:
            self.blocks_moved(tables.to_host, tables.to_device)

    def step_scheduled(self, batch: Iterable[str], prefills: Container[str], time: int) -> None:
        if self._tables.described.grows_by_one:
            self._hold(self._tables.decoded(batch, prefills), time)

    def miscounted(self, event: events.PoolMiscounted) -> None:
        self.miscounts[event.pool] = event

    def gap(self) -> None:
        self._measured = None

    def restore(self, event: events.BlocksChanged | None, time: int) -> None:
        """Those that the event does not name hold nothing."""
        before, self._tables = self._tables, BlockTables(self._tables.described)
        holdings = self._tables.apply(event) if event else {}
        self._tables.to_host, self._tables.to_device = before.to_host, before.to_device
        self.retained = {id: each for id, each in self.retained.items() if id in holdings}
        self._hold({**dict.fromkeys(self.holders, NOTHING), **holdings}, time)
        self._fill = None  # it was a share of blocks that were not right
        if self._measured:
            self.empty_slots_measured(self._measured)

    def _hold(self, holdings: Mapping[str, Holding], time: int) -> None:
        requests = self._requests
        for id, holding in holdings.items():
            if self.retained and id in self.retained:
                if holding[0]:
                    self.retained[id].blocks = holding[0]
                else:
                    self.release(id, time)
                continue
            if holding[0] or holding[2]:
                self.holders[id] = holding
            else:
                self.holders.pop(id, None)
            if (request := requests.get(id)) is not None:
                request.occupy(time, holding)

    def request_finished(self, id: str, request: Request | None, time: int) -> None:
        if blocks := self.holders.pop(id, NOTHING)[0]:
            lease = request.split.lease_seconds if request and request.split else 0
            self.retained[id] = Retained(id, request, time, blocks, time + round(lease * 1e9), time, self._freezes)

    def renew(self, seconds: Mapping[str, float], time: int) -> None:
        for id in seconds.keys() & self.retained.keys():
            retained, lease = self.retained[id], round(seconds[id] * 1e9)
            if lease > -retained.overdue(time):
                retained.leased_until, retained.leased_at = time + lease, time

    def release(self, id: str, time: int) -> None:
        retained = self.retained.pop(id)
        if retained.leased_until > retained.since:
            if retained.request and retained.request.half == "prefill":  # a decoder's last turn is never read
                self._totals.expired_leases[""] += retained.has_expired(time)
            self._observer.lease_ended(self._key, retained, time)
        if retained.is_announced or retained.overdue(time) > SUSPECT_AFTER_NS:
            self._observer.blocks_retained(self._key, retained, time, is_over=True)

    def forget_holders(self) -> None:
        """The pools keep their last values."""
        self.holders, self.retained = {}, {}

    def tick(self, time: int) -> None:
        for retained in self.retained.values():
            if not retained.is_announced and retained.overdue(time) > SUSPECT_AFTER_NS:
                retained.is_announced = True
                self._observer.blocks_retained(self._key, retained, time, is_over=False)
