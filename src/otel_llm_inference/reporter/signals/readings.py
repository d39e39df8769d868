"""The metrics that are read from the state at each export."""

import heapq
from collections.abc import Iterator

from otel_llm_inference import text
from otel_llm_inference.journal import events
from otel_llm_inference.reporter.otel.metrics import Reading
from otel_llm_inference.schema import attr, metric, registry
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.launch import Launch

_DEVICE, _SHARED, _HOST = range(3)


def of_launch(launch: Launch, top_requests: int) -> Iterator[Reading]:
    for hook, state in launch.hooks.items():
        yield metric.HOOK_STATUS, ((attr.HOOK_NAME, hook), (attr.HOOK_STATE, state)), 1
    for engine in launch.engines.values():
        yield from totals_of(engine)
        if not engine.is_replaced:
            yield from (
                (metric.ENGINE_ROLE, engine.labelled((attr.ENGINE_ROLE, role)), 1) for role in engine.scheduler.roles
            )
            if server := engine.scheduler.descriptions.get("server"):
                yield metric.UNSEEN_FRONT_END, engine.labelled((attr.FRONT_END, str(server["front_end"]))), 1
            yield from _queues(engine)
            yield from _cache(engine, top_requests, launch.time)


def totals_of(engine: Engine) -> Iterator[Reading]:
    totals = engine.totals
    for counter, key, counts in [
        (metric.TOKENS, attr.TOKEN_TYPE, totals.tokens),
        (metric.STEP_TOKENS, attr.PHASE, totals.step_tokens),
        (metric.PREEMPTIONS, attr.PREEMPTION_MODE, totals.preemptions),
        (metric.KV_HITS, attr.HIT_SOURCE, totals.hits),
        (metric.KV_MISSES, attr.MISS_CAUSE, totals.misses),
        (metric.KV_PROJECTED_HITS, attr.CAPACITY_FACTOR, totals.projected_hits),
        (metric.DRAFT_TOKENS, attr.DRAFT_STATE, totals.draft_tokens),
        (metric.FAULTY_OUTPUTS, attr.OUTPUT_FAULT, totals.faulty_outputs),
        (metric.KV_IO, attr.DIRECTION, totals.blocks_moved),
    ]:
        for label, count in counts.items():
            yield counter, engine.labelled((key, label)), count
    for count in totals.evictions.values():
        yield metric.KV_EVICTIONS, engine.labels, count
    for count in totals.expired_leases.values():
        yield metric.KV_EXPIRED_LEASES, engine.labels, count
    for activity, nanoseconds in totals.activity_nanoseconds.items():
        yield metric.ENGINE_TIME, engine.labelled((attr.ACTIVITY, activity)), nanoseconds / 1e9
    for activity, nanoseconds in totals.server_nanoseconds.items():
        yield metric.SERVER_TIME, engine.labelled((attr.SERVER_ACTIVITY, activity)), nanoseconds / 1e9
    for mode, nanoseconds in totals.decode_nanoseconds.items():
        yield metric.DECODE_TIME, engine.labelled((attr.SPECULATION_MODE, mode)), nanoseconds / 1e9
    for part, nanoseconds in totals.part_nanoseconds.items():
        yield metric.REQUEST_TIME, engine.labelled((attr.PART, part)), nanoseconds / 1e9
    for kind, nanoseconds in totals.waste_nanoseconds.items():
        yield metric.WASTE_TIME, engine.labelled((attr.WASTE_KIND, kind)), nanoseconds / 1e9
    for uses_cache, count in totals.repeated_tokens.items():
        yield metric.REPEATED_TOKENS, engine.labelled((attr.USES_CACHE, uses_cache)), count
    for rank, nanoseconds in totals.rank_nanoseconds.items():
        yield metric.STEP_RANK_TIME, engine.labelled((attr.RANK, rank)), nanoseconds / 1e9


def _queues(engine: Engine) -> Iterator[Reading]:
    for state in "running", "waiting", "swapped":
        if (count := getattr(engine.scheduler.queues, state, None)) is not None:
            yield metric.REQUEST_ACTIVE, engine.labelled((attr.REQUEST_STATE, state)), 0 if engine.has_ended else count


def _cache(engine: Engine, top_requests: int, now: int) -> Iterator[Reading]:
    cache, labels = engine.cache, engine.labels
    for tier, size in (("device", cache.bytes.device), ("host", cache.bytes.host)) if cache.bytes else ():
        if isinstance(size, int):
            yield metric.KV_MEMORY_USAGE, engine.labelled((attr.TIER, tier), (attr.KV_STATE, "active")), size
    if cache.tiers or cache.holders:  # an engine may show who holds blocks, and not its pool
        yield from _holders(engine, top_requests)
    if not cache.tiers:
        return
    for pool in cache.pools.values():
        yield from _pool(engine, pool)
    if (fill := cache.fill) is not None:
        yield metric.KV_FILL, engine.labelled((attr.TIER, "device")), fill
    if cache.knows_sharing:
        yield metric.KV_SHARED, labels, sum(held[_SHARED] for held in cache.holders.values())
    yield metric.KV_RETAINED, labels, cache.held_by_finished
    overdue = max((each.overdue(now) for each in cache.retained.values()), default=0)
    yield metric.KV_RETAINED_AGE, labels, max(0, overdue) / 1e9


def _pool(engine: Engine, pool: events.PoolChanged) -> Iterator[Reading]:
    tier = engine.labelled((attr.TIER, pool.tier))
    states = {state: getattr(pool, state) for state in registry.ATTRIBUTES[attr.KV_STATE].values}
    units = [(metric.KV_USAGE, metric.KV_LIMIT, 1)]
    if engine.cache.block_bytes:
        units.append((metric.KV_MEMORY_USAGE, metric.KV_MEMORY_LIMIT, engine.cache.block_bytes))
    for usage, limit, size in units:
        yield limit, tier, sum(states.values()) * size
        for state, blocks in states.items():
            yield usage, (*tier, (attr.KV_STATE, state)), blocks * size


def _holders(engine: Engine, top_requests: int) -> Iterator[Reading]:
    holders = engine.cache.holders
    named = (request for request in holders if request != attr.OTHER)
    largest = heapq.nlargest(top_requests, named, key=lambda id: holders[id][_DEVICE] + holders[id][_HOST])
    for tier in sorted(engine.cache.tiers) or ["device"]:
        column = _DEVICE if tier == "device" else _HOST
        series = {text.name(request): holders[request][column] for request in largest}
        series[attr.OTHER] = sum(held[column] for held in holders.values()) - sum(series.values())
        for request, blocks in series.items():
            yield metric.KV_REQUEST_USAGE, engine.labelled((attr.TIER, tier), (attr.REQUEST_ID, request)), blocks
