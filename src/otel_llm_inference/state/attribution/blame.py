"""Who caused one kind of delay. Each is charged once, however many it delays, and a victim takes a difference."""

from collections.abc import Mapping

from otel_llm_inference.state.attribution.ledger import Ledger
from otel_llm_inference.state.requests.account import MAX_CULPRITS, Mark, Shares
from otel_llm_inference.state.requests.culprit import QUEUEING, Call, Culprit, Tenant

INTERFERENCE, LORA = "interference", "lora"  # the kinds of delay that are not a scheduler's limits
SHARED_MARKS = 64  # about so many copies serve a queue of any length


class Blame:
    """The running total that each call and each tenant has been charged for one kind of delay."""

    def __init__(self, counts_as: int) -> None:
        self.total = 0.0
        self.calls: Ledger[Call] = Ledger()
        self.tenants: Ledger[Tenant] = Ledger()
        self._is_queueing = counts_as == QUEUEING
        self._mark, self._uses = Mark(0, {}, {}), 0

    def charge(self, weights: Mapping[Culprit, float], nanoseconds: float, victims: int) -> None:
        """Share one step's delay among its culprits, by their weights."""
        if nanoseconds > 0 and (whole := sum(weights.values())):
            calls, tenants, is_queueing, each = [], [], self._is_queueing, nanoseconds / whole
            for culprit, weight in weights.items():
                call, amount = culprit.call, weight * each
                if is_queueing:
                    culprit.queueing += amount * victims
                else:
                    culprit.interference += amount * victims
                calls.append((call, amount))
                if call.tenant is not None:
                    tenants.append((call.tenant, amount))
            self.total += nanoseconds
            self.calls.charge(calls, self.total)
            self.tenants.charge(tenants, self.total)

    def mark(self, waiting: int = 0) -> Mark:
        """At the end of a long queue, a mark that is a moment old is as good as a new one."""
        self._uses += 1
        if self._mark.total != self.total and (self._mark.total < 0 or self._uses > waiting // SHARED_MARKS):
            self._mark, self._uses = Mark(self.total, self.calls.charged.copy(), self.tenants.charged.copy()), 0
        return self._mark

    def since(self, mark: Mark, start: int, victim: Call, own: float = 0) -> Shares | None:
        """The largest shares of what others have been charged since then, among those that were there.

        `own` is what the victim itself was charged, which matters only if its call has other sequences.
        """
        own_call = self.calls.growth(victim, mark.calls)
        own = min(own, own_call) if victim.sequences > 1 else own_call
        if (whole := self.total - mark.total - own) < 1:
            return None
        calls = self.calls.largest(mark.calls, mark.total, start).items()
        others = [(call, min(1, amount / whole)) for call, amount in calls if amount >= 1 and call is not victim]
        shares = Shares(others[:MAX_CULPRITS], (), min(1, (own_call - own) / whole))
        if not self.tenants.is_empty:
            tenants = {**self.tenants.largest(mark.tenants, mark.total, start)}
            if (sender := victim.tenant) is not None and sender in tenants:
                tenants[sender] -= own_call
            shares.tenants = [(tenant, min(1, amount / whole)) for tenant, amount in tenants.items() if amount >= 1]
        return shares

    def forget_retired(self) -> None:
        """For when nobody is left whom they could have delayed."""
        self.calls.forget_retired()
        self.tenants.forget_retired()
        self._mark = Mark(-1, {}, {})
