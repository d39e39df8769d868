"""For how much of a request's wait for a slot all of the slots were held by requests of lower priority."""

import math
from collections import deque
from collections.abc import Sequence

from otel_llm_inference.schema import priorities
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.scheduler import Scheduler

MAX_RUNS = 256


class SlotHolders:
    """The highest priority in each full batch. Its clock is the running total of the time without a free slot."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._runs: deque[tuple[float, float]] = deque(maxlen=MAX_RUNS)  # when each began, and that priority's place

    def note(self, batch: Sequence[str], slots: int, now: float) -> None:
        """A batch that does not fill the slots, as with pipeline parallelism, says nothing of the other holders."""
        if place := self._order():
            holders = [*map(self._scheduler.reported, batch)] if len(batch) >= slots else []
            first = min((place(each.queued.priority) for each in holders if each and each.queued), default=-math.inf)
            if not self._runs or self._runs[-1][1] != first:
                self._runs.append((now, first))

    def share_below(self, request: Request, since: float, now: float) -> float:
        if not (self._runs and request.queued and (place := self._order())):
            return 0
        own, below, end = place(request.queued.priority), 0.0, now
        for start, first in reversed(self._runs):
            below += (end - max(start, since)) * (first > own)
            if (end := start) <= since:
                break
        return below / (now - since)

    def _order(self) -> priorities.Place | None:
        return priorities.order(self._scheduler.descriptions.get("settings", {}))
