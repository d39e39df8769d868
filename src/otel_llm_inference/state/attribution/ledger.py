"""Running totals by call or by tenant, of which only those that a victim could yet name are remembered."""

import heapq
from bisect import bisect_right
from collections.abc import Mapping
from itertools import repeat
from operator import sub
from typing import Generic, TypeVar

from otel_llm_inference.state.requests.account import MAX_CULPRITS
from otel_llm_inference.state.requests.culprit import Party

MAX_RETIRED = 256
_RANKED = MAX_CULPRITS + 1  # one of them may be the victim's own
_Party = TypeVar("_Party", bound=Party)


class Ledger(Generic[_Party]):
    """What each party has been charged for one kind of delay."""

    def __init__(self) -> None:
        self.charged: dict[_Party, float] = {}
        self.forget_retired()

    @property
    def has_retired(self) -> bool:
        return bool(self._retired)

    def growth(self, party: _Party, before: Mapping[_Party, float]) -> float:
        """Of one that is not retired."""
        return max(0, self.charged.get(party, 0) - before.get(party, 0))

    def largest(self, before: Mapping[_Party, float], start: int) -> dict[_Party, float]:
        """The totals that have grown most, among the parties that were there after `start`.

        This is the reporter's hottest code, so each pass over the parties runs in C.
        """
        first = bisect_right(self._untils, start)
        parties, totals = [*self.charged, *self._retired[first:]], [*self.charged.values(), *self._totals[first:]]
        amounts: list[float] = [*map(sub, totals, map(before.get, parties, repeat(0.0)))]
        found = {}
        for amount in sorted(amounts, reverse=True)[:_RANKED]:
            at = amounts.index(amount)
            found[parties[at]], amounts[at] = amount, -1.0
        return found

    def retire(self, party: _Party) -> None:
        """It will be charged no more, and is kept only for victims that are still open."""
        if amount := self.charged.pop(party, 0):
            # Processes' times can be a little out of order. To end one early blames nobody who was not there.
            later = bisect_right(self._untils, until := party.until or 0)
            self._untils[later:] = repeat(until, len(self._untils) - later + 1)
            self._retired.append(party)
            self._totals.append(amount)
            if len(self._retired) > self._thin_at:
                self._thin()

    def forget_retired(self) -> None:
        """For when nobody is left whom they could have delayed."""
        self._retired: list[_Party] = []
        self._totals: list[float] = []
        self._untils: list[int] = []
        self._thin_at = MAX_RETIRED

    def _thin(self) -> None:
        """Whoever still waits has waited for all who came later, so one with enough larger successors is not named."""
        by_start = sorted(zip([each.since for each in self._retired], self._totals, strict=True))
        kept: list[int] = []
        largest = [0.0] * _RANKED
        for at in reversed(range(len(self._retired))):
            while by_start and by_start[-1][0] >= (self._retired[at].until or 0):
                heapq.heappushpop(largest, by_start.pop()[1])
            if self._totals[at] > largest[0]:
                kept.append(at)
        kept = kept[: 16 * MAX_RETIRED][::-1]
        self._retired = [self._retired[at] for at in kept]
        self._totals, self._untils = [self._totals[at] for at in kept], [self._untils[at] for at in kept]
        self._thin_at = len(kept) + MAX_RETIRED
