"""Steps, tokens, throughput and where the requests' time went."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from otel_llm_inference.report.model.figures.census import Census
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import Step
from otel_llm_inference.report.model.totals import Totals
from otel_llm_inference.schema import attr, metric, outcomes
from otel_llm_inference.schema.parts import PARTS


class Throughput(NamedTuple):
    """The rates of a run, from its first request's arrival until its last one's end."""

    seconds: float
    requests_per_second: float
    output_tokens_per_second: float
    input_tokens_per_second: float


class Traffic:
    """The work that a run did. Counters are exact, so spans are added up only where a recording lacks them."""

    def __init__(
        self,
        requests: list[Request],
        steps: list[Step],
        census: Census,
        totals: Totals,
        clock_steps: Mapping[int, int],
        since: int,
    ) -> None:
        """`since` is when a window begins. Its requests may have arrived long before."""
        self._requests, self._steps, self._census, self._totals = requests, steps, census, totals
        self._clock_steps, self._since = clock_steps, since
        self._traced_tokens: dict[str, int] = {}
        self.step_count = max(totals.samples(metric.STEP_REQUESTS), totals.samples(metric.STEP_DURATION))

    def tokens(self, kind: str) -> int:
        if counted := self._totals.by(metric.TOKENS, attr.TOKEN_TYPE):
            return counted.get(kind, 0)
        if kind not in self._traced_tokens:
            field = f"{kind}_tokens"
            self._traced_tokens[kind] = sum(getattr(each, field) or 0 for each in self._requests if each.phases)
        return self._traced_tokens[kind]

    @cached_property
    def hit_rate(self) -> float | None:
        return min(1, self.tokens("cached") / asked) if (asked := self.tokens("input")) else None

    @cached_property
    def throughput(self) -> Throughput | None:
        if (seconds := self._period()) <= 0:
            return None
        amounts = self._census.succeeded, self.tokens("output"), self.tokens("input")
        return Throughput(seconds, *(each / seconds for each in amounts))

    def _period(self) -> float:
        """The seconds from the first arrival to the last end."""
        gauges = [*self._totals.series(metric.FIRST_ARRIVAL), *self._totals.series(metric.LAST_END)]
        # The gauges leave out the requests that a server rejected, so the spans must too.
        times = [time for each in self._requests if each.phases or not gauges for time in (each.start, each.end)]
        if not (times and self._census.is_all_traced):
            # An early release has no such gauges, but its steps show where untraced requests ran.
            steps = [each.start for each in self._steps] if times else []
            times += [round(each.value * 1e9) + self._clock_steps[each.launch] for each in gauges] or steps
        return (max(times, default=0) - max(self._since, min(times, default=0))) / 1e9

    @cached_property
    def seconds_by_part(self) -> dict[str, float]:
        """Summed over all requests."""
        if counted := self._totals.sums_by(metric.REQUEST_TIME, attr.PART):
            return {part: seconds for part, seconds in counted.items() if part in PARTS and seconds > 0}
        totals: dict[str, float] = {}
        for request in self._requests:
            for part, seconds in request.parts.items():
                totals[part] = totals.get(part, 0) + seconds
        return totals

    def waited(self, kind: str) -> float:
        """The seconds that all requests spent in one kind of wait."""
        if self._census.is_all_traced:
            return sum(each.waited(kind) for each in self._requests)
        return outcomes.waited(kind, self.seconds_by_part)

    @property
    def preempted_seconds(self) -> float:
        traced = (each.preempted_seconds or 0 for each in self._requests if each.preemptions)
        return self.seconds_by_part.get("preempted") or sum(traced)
