"""Whether requests queued at one rank or engine while another had room for them."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from otel_llm_inference.report.model.figures import ranks
from otel_llm_inference.report.model.figures.ranks import Rank
from otel_llm_inference.report.model.figures.waste import Waste
from otel_llm_inference.report.model.replicas import Uneven
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import EngineKey
from otel_llm_inference.schema import attr
from otel_llm_inference.schema.imbalance import AVOIDABLE, room_during

MIN_SECONDS = 1
MIN_QUEUED_SHARE = 0.5  # of the time in queues. The best balancer leaves some, when a burst drains unevenly


class Wait(NamedTuple):
    """Time that was spent in a queue while a peer had room."""

    seconds: float
    peer: str  # empty if no span names it


_NO_WAIT = Wait(0, "")


class Imbalance:
    """The uneven load of one recording: within each launch as its reporter saw it, and between launches."""

    def __init__(
        self, all_ranks: list[Rank], waste: Waste, between: Mapping[EngineKey, Uneven], parts: Mapping[str, float]
    ) -> None:
        self._ranks, self._waste, self._between = all_ranks, waste, between
        self.queued_seconds = sum(parts.get(each, 0) for each in AVOIDABLE)
        self._within = waste.seconds("imbalance")
        self._across = sum(each.seconds for each in between.values())
        self.seconds = min(self.queued_seconds, self._within + self._across)

    @property
    def is_main_cause(self) -> bool:
        """Whether it accounts for most of the queueing, so that more capacity would be the wrong fix."""
        return self.seconds >= max(MIN_SECONDS, MIN_QUEUED_SHARE * self.queued_seconds)

    @property
    def is_between_ranks(self) -> bool:
        """The queue and the room were behind one front end."""
        return self.peer.startswith("rank") and " of " not in self.peer

    @property
    def busiest(self) -> str:
        """The name of the one at which most of that time was spent. It is empty without metrics."""

        def lost(rank: Rank) -> tuple[float, float]:
            across = self._between[rank.engine].seconds if rank.engine in self._between else 0
            return rank.avoidable_seconds + across, rank.queued_seconds

        found = max(self._ranks, key=lost, default=None)
        return ranks.names(self._ranks)[found.engine, found.rank] if found else ""

    @cached_property
    def peer(self) -> str:
        """The name of one that had room."""
        if self._across > self._within:
            return max(self._between.values(), key=lambda each: each.seconds).rooms[0].peer
        busiest = self.busiest  # ranks may have taken turns
        named = (self.of(each).peer for each in self._waste.traced(attr.IMBALANCE_SECONDS))
        if found := next((each for each in named if each != busiest), None):
            return found
        idlest = min(self._ranks, key=lambda each: each.step_seconds, default=None)
        return ranks.names(self._ranks)[idlest.engine, idlest.rank] if idlest else ""

    def of(self, request: Request) -> Wait:
        if not (request.waste or self._between):
            return _NO_WAIT
        found = Wait(request.wasted(attr.IMBALANCE_SECONDS), request.waste.text(attr.IMBALANCE_PEER) or "")
        if uneven := self._between.get(request.engine):
            waits = ((each.start, each.end) for each in request.phases if each.name in ("queue", "preempted"))
            nanoseconds, peer = room_during(uneven.rooms, waits)
            found = max(found, Wait(min(nanoseconds / 1e9, _queued(request)), peer))
        return found

    def explains(self, request: Request | None) -> bool:
        """Whether it is the main cause of this request's queueing, or else of all."""
        if self.is_main_cause or request is None:
            return self.is_main_cause
        return self.of(request).seconds >= MIN_QUEUED_SHARE * _queued(request) > 0


def _queued(request: Request) -> float:
    return sum(request.parts.get(each, 0) for each in AVOIDABLE)
