"""Running totals by call or by tenant, of which only those that a victim could yet name are ranked."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from operator import attrgetter, sub
from typing import Generic, TypeVar

from msgspec import Struct

from otel_llm_inference.state.requests.account import MAX_CULPRITS
from otel_llm_inference.state.requests.culprit import Party

MAX_RETIRED = 4096
THIN_AFTER = 16  # new contenders, or half as many as were kept if that is more
_RANKED = MAX_CULPRITS + 1  # one of them may be the victim's own
_Party = TypeVar("_Party", bound=Party)


class _Entry(Struct, Generic[_Party], gc=False):
    """A party's total, with the ledger's clock at its first charge and at its last."""

    party: _Party
    total: float
    first: float
    last: float
    retired: float = 0  # the clock when it retired
    until: int = 0  # and the time


_party, _total, _first, _retired, _until = map(attrgetter, ("party", "total", "first", "retired", "until"))
_last_and_total = attrgetter("last", "total")


class Ledger(Generic[_Party]):
    """What each party has been charged for one kind of delay. Its clock is the sum of all charges so far.

    A victim of a party's last charge has also suffered the whole of each total that began then or later. So a party
    with enough larger successors is named by nobody. The others are the contenders, and are few in any batch.
    """

    def __init__(self) -> None:
        self.charged: dict[_Party, float] = {}  # of all that are not retired
        self._entries: dict[_Party, _Entry[_Party]] = {}  # likewise
        self._contenders: dict[_Party, _Entry[_Party]] = {}  # of those
        self._clock = 0.0
        self._thin_at = THIN_AFTER
        self._retired: list[_Entry[_Party]] = []  # the contenders that have retired, in that order
        self._ranking: dict[_Party, float] = {}  # the last, and what it was asked for
        self._ranked_for: tuple[float, int] | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.charged or self._retired)

    def charge(self, amounts: Iterable[tuple[_Party, float]], clock: float) -> None:
        """`clock` includes these amounts."""
        charged, contenders = self.charged, self._contenders
        for party, amount in amounts:
            if (entry := contenders.get(party)) is None:
                entry = contenders[party] = self._entries.setdefault(party, _Entry(party, 0.0, clock, clock))
            entry.total = charged[party] = entry.total + amount
            entry.last = clock
        self._clock, self._ranked_for = clock, None
        if len(contenders) + len(self._retired) > self._thin_at:
            self._thin()

    def growth(self, party: _Party, before: Mapping[_Party, float]) -> float:
        """Of one that is not retired."""
        return max(0, self.charged.get(party, 0) - before.get(party, 0))

    def largest(self, before: Mapping[_Party, float], clock: float, start: int) -> Mapping[_Party, float]:
        """The totals that have grown most since that clock, among the parties that were there after `start`.

        All holders of a full batch are contenders, but the requests that it admits together share one ranking.
        """
        retired = self._retired
        first = max(bisect_right(retired, start, key=_until), bisect_right(retired, clock, key=_retired))
        if self._ranked_for != (clock, first):
            entries = [*self._contenders.values(), *retired[first:]]
            amounts = [*map(sub, map(_total, entries), map(before.get, map(_party, entries), repeat(0.0)))]
            self._ranked_for, self._ranking = (clock, first), {}
            for amount in sorted(amounts, reverse=True)[:_RANKED]:
                at = amounts.index(amount)
                self._ranking[entries[at].party], amounts[at] = amount, -1.0
        return self._ranking

    def retire(self, party: _Party) -> None:
        """It will be charged no more, and is kept only for victims that are still open."""
        del self.charged[party], self._entries[party]
        if (entry := self._contenders.pop(party, None)) and entry.total:
            entry.retired, entry.until, self._ranked_for = self._clock, party.until or 0, None
            # Processes' times can be a little out of order. To end one early blames nobody who was not there.
            for later in self._retired[bisect_right(self._retired, entry.until, key=_until) :]:
                later.until = entry.until
            self._retired.append(entry)

    def forget_retired(self) -> None:
        """For when nobody is left whom they could have delayed."""
        self._retired, self._ranking, self._ranked_for = [], {}, None

    def _thin(self) -> None:
        beaten = set(self._beaten())
        self._contenders = {party: entry for party, entry in self._contenders.items() if party not in beaten}
        self._retired = [entry for entry in self._retired if entry.party not in beaten][-MAX_RETIRED:]
        kept = len(self._contenders) + len(self._retired)
        self._thin_at = kept + max(THIN_AFTER, kept // 2)

    def _beaten(self) -> Iterator[_Party]:
        """Those with enough successors that are at least as large. Of equals in one step, the first are kept."""
        entries = sorted([*self._contenders.values(), *self._retired], key=_last_and_total, reverse=True)
        of_many_steps = sorted([entry for entry in entries if entry.first < entry.last], key=_first)
        largest = [0.0] * _RANKED
        for entry in entries:
            while of_many_steps and of_many_steps[-1].first >= entry.last:
                heapq.heappushpop(largest, of_many_steps.pop().total)
            if entry.total <= largest[0]:
                yield entry.party
            elif entry.first == entry.last:
                heapq.heapreplace(largest, entry.total)
