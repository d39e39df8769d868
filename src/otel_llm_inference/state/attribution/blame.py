"""Who caused one kind of delay. Each is charged once, however many it delays, and a victim takes a difference."""

import heapq
from collections.abc import Mapping

from otel_llm_inference.state.requests.account import MAX_CULPRITS, Culprit, Mark

INTERFERENCE, LORA = "interference", "lora"  # the kinds of delay that are not a scheduler's limits
MAX_RETIRED = 256
SHARED_MARKS = 64  # about so many copies serve a queue of any length


class Blame:
    """The running total that each culprit has been charged for one kind of delay."""

    def __init__(self) -> None:
        self.total = 0.0
        self.charged: dict[Culprit, float] = {}
        self._retired: list[tuple[Culprit, float]] = []
        self._thin_at = MAX_RETIRED
        self._mark, self._uses = Mark(0, {}), 0

    def charge(self, weights: Mapping[Culprit, float], nanoseconds: float, victims: int) -> None:
        """Share one step's delay among its culprits, by their weights."""
        if nanoseconds > 0 and (whole := sum(weights.values())):
            charged, each = self.charged, nanoseconds / whole
            for culprit, weight in weights.items():
                charged[culprit] = charged.get(culprit, 0) + weight * each
                culprit.caused += weight * each * victims
            self.total += nanoseconds

    def mark(self, waiting: int = 0) -> Mark:
        """At the end of a long queue, a mark that is a moment old is as good as a new one."""
        self._uses += 1
        if self._mark.total != self.total and (self._mark.total < 0 or self._uses > waiting // SHARED_MARKS):
            self._mark, self._uses = Mark(self.total, self.charged.copy()), 0
        return self._mark

    def since(self, mark: Mark, start: int, victim: Culprit) -> list[tuple[Culprit, float]]:
        """The largest shares of what others have been charged since then, among those that were there."""
        before = mark.charged.get
        amounts = {culprit: amount - before(culprit, 0) for culprit, amount in self.charged.items()}
        for culprit, amount in reversed(self._retired):
            if (culprit.until or 0) <= start:
                break
            amounts[culprit] = amount - before(culprit, 0)
        whole = self.total - mark.total - amounts.pop(victim, 0)
        if whole < 1:
            return []
        # A sort runs in C, where `heapq.nlargest` does not.
        largest = sorted(amounts, key=amounts.__getitem__, reverse=True)[:MAX_CULPRITS]
        return [(culprit, min(1, amounts[culprit] / whole)) for culprit in largest if amounts[culprit] >= 1]

    def retire(self, culprit: Culprit) -> None:
        """It will be charged no more, and is kept only for victims that are still open."""
        if amount := self.charged.pop(culprit, 0):
            self._retired.append((culprit, amount))
            if len(self._retired) > self._thin_at:
                self._thin()

    def forget_retired(self) -> None:
        """For when nobody is left whom they could have delayed."""
        self._retired, self._thin_at, self._mark = [], MAX_RETIRED, Mark(-1, {})

    def _thin(self) -> None:
        """Whoever still waits has waited for all who came later, so one with enough larger successors is not named."""
        by_start = sorted(self._retired, key=lambda each: each[0].since)
        kept: list[tuple[Culprit, float]] = []
        largest = [0.0] * (MAX_CULPRITS + 1)  # one of them may be the victim itself
        for culprit, amount in reversed(self._retired):
            while by_start and by_start[-1][0].since >= (culprit.until or 0):
                heapq.heappushpop(largest, by_start.pop()[1])
            if amount > largest[0]:
                kept.append((culprit, amount))
        most = 16 * MAX_RETIRED
        self._retired = kept[most - 1 :: -1] if len(kept) > most else kept[::-1]
        self._thin_at = len(self._retired) + MAX_RETIRED
