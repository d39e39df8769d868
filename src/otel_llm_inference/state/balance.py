"""Finds the engines of a launch that have a queue while a peer has room."""

from collections.abc import Collection

from otel_llm_inference.schema.imbalance import Load, Room, peer_name
from otel_llm_inference.state.engine import Engine

LONGEST_LOOK_NS = 1_000_000_000  # one look says nothing of a longer time before it


def look(engines: Collection[Engine], since: int, time: int) -> None:
    """Take the queues as they are now to have been so since the last look. Sampling them costs a step nothing."""
    if len(engines) < 2 or time <= since:
        return
    loads = {each: _load(each) for each in engines if _is_serving(each)}
    for engine, load in loads.items():
        if load.waiting and engine.scheduler.has_queued_work:
            free = (each for each, theirs in loads.items() if theirs.has_room_for(load) and _could_take(each, engine))
            if peer := min(free, key=loads.__getitem__, default=None):
                name = peer_name(peer.index, peer.seen.data_parallel_rank, peer.instance == engine.instance)
                engine.waste.peer_had_room(Room(max(since, time - LONGEST_LOOK_NS), time, name))


def _is_serving(engine: Engine) -> bool:
    """A scheduler gives its settings when it is ready, and its queues only once it has had a request."""
    has_started = engine.scheduler.queues is not None or "settings" in engine.scheduler.descriptions
    return has_started and bool(engine.pids) and not (engine.has_ended or engine.is_replaced)


def _load(engine: Engine) -> Load:
    queues = engine.scheduler.queues
    return Load(queues.running, queues.waiting + (queues.swapped or 0)) if queues else Load()


def _could_take(peer: Engine, engine: Engine) -> bool:
    """Whether the peer does the same job, and its few requests do not fill its pool."""
    if (peer.seen.name, peer.seen.model) != (engine.seen.name, engine.seen.model) or peer.labels == engine.labels:
        return False
    if peer.scheduler.roles and peer.scheduler.roles != engine.scheduler.roles:
        return False
    # An offline program that holds two engines has its reasons to give one of them a whole batch.
    if peer.instance != engine.instance and not _has_server(engine):
        return False
    pool = peer.cache.pools.get("device")
    return pool is None or pool.active <= pool.free + pool.cached


def _has_server(engine: Engine) -> bool:
    newest = next(reversed(engine.scheduler.requests.values()), None)
    return "server" in engine.scheduler.descriptions or (newest is not None and newest.server_pid is not None)
