"""The times in which an engine had a queue while its replica in another launch had room.

A reporter sees only its own launch, so these come from the gauges of each, as often as those were sampled.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from itertools import pairwise
from typing import NamedTuple

from otel_llm_inference.report.model.figures import ranks
from otel_llm_inference.report.model.figures.metered import Metered
from otel_llm_inference.report.model.figures.over_time import Gauges
from otel_llm_inference.report.model.figures.ranks import Rank
from otel_llm_inference.report.model.telemetry import EngineKey, Span
from otel_llm_inference.report.model.totals import Totals
from otel_llm_inference.schema import attr, metric
from otel_llm_inference.schema.imbalance import Load, Room


class Replica(NamedTuple):
    """An engine as a peer of others."""

    name: str
    job: Hashable  # equal for engines that could serve each other's requests
    ready: int | None  # when its start-up ended, if that was recorded
    last_seen: int


class Uneven(NamedTuple):
    """One engine's queue while a replica had room."""

    rooms: list[Room]
    seconds: float  # summed over the requests that waited


class _Samples:
    """One engine's load over time, with its ranks added up."""

    def __init__(self) -> None:
        self.running: Counter[int] = Counter()  # by time
        self.waiting: Counter[int] = Counter()
        self.times: list[int] = []

    def at(self, time: int) -> Load:
        """An engine gives no queues until it has had a request."""
        if not (after := bisect_right(self.times, time)):
            return Load()
        return Load(self.running[self.times[after - 1]], self.waiting[self.times[after - 1]])


def of(
    models: Mapping[EngineKey, Hashable], all_ranks: list[Rank], startups: list[Span], metered: Metered, totals: Totals
) -> dict[EngineKey, Replica]:
    """The engines that are known to have been up. Offline programs do not share their work, so they have none."""
    if len({each.launch for each in models}) < 2 or not metered.has_server:
        return {}
    names = {key: name for (key, _), name in reversed(ranks.names(all_ranks).items())}
    ready = {each.engine: each.end for each in startups if attr.ERROR_TYPE not in each.attributes}
    last_seen = {each.engine: each.time for each in sorted(totals.series(metric.CRASHES), key=lambda each: each.time)}
    return {
        key: Replica(names[key], (model, *metered.roles(key)), ready.get(key), last_seen[key])
        for key, model in models.items()
        if key in names and key in last_seen
    }


def uneven(replicas: Mapping[EngineKey, Replica], gauges: Gauges) -> dict[EngineKey, Uneven]:
    samples: defaultdict[EngineKey, _Samples] = defaultdict(_Samples)
    for time, key, count in gauges.running_requests:
        samples[key].running[time] += count
    for time, key, count in gauges.waiting_requests:
        samples[key].waiting[time] += count
    for each in samples.values():
        each.times = sorted(each.waiting)
    lives = {
        key: (each.ready or next(iter(samples[key].times), each.last_seen), each.last_seen)
        for key, each in replicas.items()
    }
    found = {}
    for key, own in replicas.items():
        peers = [other for other, each in replicas.items() if other.launch != key.launch and each.job == own.job]
        rooms, seconds = [], 0.0
        for start, end in pairwise(samples[key].times if peers else ()):
            if (load := samples[key].at(start)).waiting:
                alive = (each for each in peers if lives[each][0] <= start <= lives[each][1])
                # A peer's samples are not taken at the same moments, so it must have had room on both sides.
                free = (it for it in alive if all(samples[it].at(time).has_room_for(load) for time in (start, end)))
                if peer := next(free, None):
                    rooms.append(Room(start, end, replicas[peer].name))
                    seconds += (load.waiting + samples[key].at(end).waiting) / 2 * (end - start) / 1e9
        if rooms:
            found[key] = Uneven(rooms, seconds)
    return found
