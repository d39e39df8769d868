"""What a request carries so that its time can be explained. The `attribution` package fills it in."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from otel_llm_inference.state.requests.culprit import Call, Culprit, Tenant

QUEUED, PREEMPTED, RUNNING = "queued", "preempted", "running"
MAX_CULPRITS = 3  # that are named for one request
MIN_DELAY_NS = 1_000_000
# In place of a table that a request needs only later, since a queue can be very long.
NOT_YET: Any = MappingProxyType({})
_Who = TypeVar("_Who")


class Mark(Struct, eq=False, gc=False):
    """How much each call and tenant had been charged for one kind of delay when a stretch began."""

    total: float
    calls: Mapping[Call, float]
    tenants: Mapping[Tenant, float]


class Shares(Struct, gc=False):
    """The shares of one kind of delay, during one stretch, that fall to its largest culprits."""

    calls: Sequence[tuple[Call, float]]
    tenants: Sequence[tuple[Tenant, float]]
    own_call: float  # the other sequences of the victim's call, which are in neither of those
    lower_priority: float = 0  # the share in which requests of lower priority held every slot


class Cost(NamedTuple):
    """What one call or tenant cost a request."""

    part: str  # in which it cost most
    nanoseconds: float  # in that part
    elsewhere: float  # in all others


class Stretch(Struct, gc=False):
    """A time that a request spent queued, running or preempted. It lasts until the next one starts."""

    kind: str
    start: int
    marks: Mapping[str, Mark] = NOT_YET  # by kind of delay, while it lasts
    shares: Mapping[str, Shares] = NOT_YET  # of each, once it has ended
    options: Mapping[str, float] = NOT_YET  # what each sampling option that it did not ask for added to its steps
    prefill_end: int = 0
    prefill_tokens: int = 0
    own_prefill: float = 0  # its own share of what prefills added to its steps
    tokens_again: int = 0  # that it had computed before a preemption


class Account(Struct, eq=False, gc=False):
    """One request's stretches and, once those are settled, its parts and the delays that others caused it."""

    culprit: Culprit  # this request itself
    stretches: list[Stretch]
    parts: dict[str, float] = NOT_YET  # nanoseconds
    step_time: float = 0.0  # its share of the steps that it was in
    caused: Sequence[float] = (0, 0)  # the queueing and interference that its culprit had when it closed
    own_call: float = 0.0  # what the other sequences of its call cost it
    lower_priority: float = 0.0  # its wait while requests of lower priority held every slot
    delayed_by: Sequence[tuple[Call, Cost]] = ()  # the other calls that cost it most, once it has closed
    delayed_by_tenants: Sequence[tuple[str, Cost]] = ()
    _calls: dict[Call, dict[str, float]] = NOT_YET  # what each cost it, by part
    _tenants: dict[str, dict[str, float]] = NOT_YET

    def open_books(self) -> None:
        """This comes before anything is added to it."""
        if self._calls is NOT_YET:
            self.parts, self._calls, self._tenants = {**self.parts}, {}, {}

    def add(self, part: str, nanoseconds: float) -> None:
        if nanoseconds > 0:
            self.parts[part] = self.parts.get(part, 0) + nanoseconds

    def blame(self, shares: Shares | None, part: str, nanoseconds: float) -> None:
        if shares is None:
            return
        for call, share in shares.calls:
            if call.id or call.rank is not None:
                costs = self._calls.setdefault(call, {})
                costs[part] = costs.get(part, 0) + share * nanoseconds
        for tenant, share in shares.tenants:
            costs = self._tenants.setdefault(tenant.name, {})
            costs[part] = costs.get(part, 0) + share * nanoseconds
        self.own_call += shares.own_call * nanoseconds
        self.lower_priority += shares.lower_priority * nanoseconds

    def close_books(self, may_reopen: bool) -> None:
        """Name its culprits. What the others cost it takes kilobytes, and its spans may wait long to be sent."""
        self.delayed_by, self.delayed_by_tenants = _costliest(self._calls), _costliest(self._tenants)
        if not may_reopen:
            self._calls = self._tenants = NOT_YET


def _costliest(costs: Mapping[_Who, Mapping[str, float]]) -> list[tuple[_Who, Cost]]:
    totals = {who: total for who, by_part in costs.items() if (total := sum(by_part.values())) >= MIN_DELAY_NS}
    found = []
    for who in sorted(totals, key=totals.__getitem__, reverse=True)[:MAX_CULPRITS]:
        part = max(by_part := costs[who], key=by_part.__getitem__)
        found.append((who, Cost(part, by_part[part], totals[who] - by_part[part])))
    return found
