"""Finds the request with the worst TTFT in each period, which its duration alone would not get traced."""

from typing import NamedTuple

from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.requests.request import Request

PERIOD_NS = 10_000_000_000
ALWAYS_SLOW_NS = 1_000_000_000


class Ended(NamedTuple):
    """A request that has closed."""

    engine: Engine
    request: Request
    end: int


class WorstTtft:
    """Holds one request until its period is over. To keep each new worst at once would keep all of a growing queue."""

    def __init__(self, slow_ns: float) -> None:
        self._least = min(slow_ns / 10, ALWAYS_SLOW_NS)
        self._worst: Ended | None = None
        self._ttft, self._due = self._least, 0

    def add(self, engine: Engine, request: Request, end: int) -> None:
        """A request that ended with no token waited for one all its life."""
        if (ttft := (request.first_output or end) - request.arrival) >= self._ttft:
            self._due = self._due if self._worst else end + PERIOD_NS
            self._worst, self._ttft = Ended(engine, request, end), ttft

    def take(self, time: int | None) -> Ended | None:
        """The worst of a period that is over by then. With no time, it is over in any case."""
        if time is not None and time < self._due:
            return None
        worst, self._worst, self._ttft = self._worst, None, self._least
        return worst
