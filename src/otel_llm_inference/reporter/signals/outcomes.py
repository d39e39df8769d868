"""Counts how every request ended, traced or not, so that a report's verdicts do not depend on the sampler."""

from collections.abc import Iterator, Mapping

from otel_llm_inference.reporter.otel.metrics import Metrics, Reading
from otel_llm_inference.schema import attr, metric, outcomes
from otel_llm_inference.state.engine import Engine, Labels
from otel_llm_inference.state.requests.request import Request

_SHORTEST_WAIT = min(seconds for _, seconds in outcomes.WAITS.values())


class Outcomes:
    """The counts from which a report judges a run."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._period: tuple[int, int] | None = None
        metrics.observe(self._readings)

    def closed(self, engine: Engine, request: Request, end: int, is_handed_on: bool) -> None:
        """A request that is handed on to a decode node has its latencies counted there."""
        seconds = self._extend_period(request.arrival, end)
        if seconds >= _SHORTEST_WAIT:
            self._count_waits(engine, request, seconds)
        if request.half == "decode" and outcomes.has_failed_transfer(
            request.recomputed_tokens, request.input_tokens, request.preemptions
        ):
            self._count_setback(engine, "failed_transfer", False)
        if not is_handed_on and not request.error_type:
            self._count_latencies(engine, request, seconds)

    def left_at_server(self, labels: Labels, arrival: int, end: int, parts: Mapping[str, float]) -> None:
        """Count a request whose client hung up before any engine was asked."""
        seconds = self._extend_period(arrival, end)
        outcome = (attr.LATENCY_KIND, "duration"), (attr.OUTCOME, "abandoned")
        self._metrics.record(metric.REQUEST_LATENCY, (*labels, *outcome), seconds)
        for kind in outcomes.WAITS:
            if outcomes.is_long_wait(kind, outcomes.waited(kind, parts), seconds):
                setback = (attr.SETBACK, kind), (attr.BY_LONG_PROMPTS, False)
                self._metrics.add(metric.REQUEST_SETBACKS, (*labels, *setback))

    def _extend_period(self, arrival: int, end: int) -> float:
        """Return the request's seconds."""
        first, last = self._period or (arrival, end)
        self._period = min(first, arrival), max(last, end)
        return max(0, end - arrival) / 1e9

    def _count_latencies(self, engine: Engine, request: Request, seconds: float) -> None:
        outcome, tokens = "succeeded", request.output_tokens
        if request.reason == "abort" and not (request.is_session and request.answered is None):
            is_unstreamed = request.is_unstreamed and not request.was_refused
            lag = request.received.lag_before / 1e9 if request.received else 0
            was_abandoned = outcomes.was_abandoned(seconds, _parts(request), tokens, is_unstreamed, lag)
            outcome = "abandoned" if was_abandoned else "aborted"
        first_output = request.first_token and request.first_output
        ttft = (first_output - request.arrival) / 1e9 if first_output else None
        tpot = outcomes.time_per_output_token(seconds, ttft, tokens)
        for kind, value in ("duration", seconds), ("time_to_first_token", ttft), ("time_per_output_token", tpot):
            if value is not None:
                labels = *engine.labels, (attr.LATENCY_KIND, kind), (attr.OUTCOME, outcome)
                self._metrics.record(metric.REQUEST_LATENCY, labels, value)

    def _count_waits(self, engine: Engine, request: Request, seconds: float) -> None:
        parts = _parts(request)
        for kind in outcomes.WAITS:
            if request.account and outcomes.is_long_wait(kind, outcomes.waited(kind, parts), seconds):
                costs = request.account.delayed_by
                delays = ((cost.part, cost.nanoseconds / 1e9, who.prompt_tokens) for who, cost in costs)
                is_blamed = outcomes.is_by_long_prompts(kind, parts, request.input_tokens, delays)
                self._count_setback(engine, kind, is_blamed)

    def _count_setback(self, engine: Engine, kind: str, is_by_long_prompts: bool) -> None:
        labels = engine.labelled((attr.SETBACK, kind), (attr.BY_LONG_PROMPTS, is_by_long_prompts))
        self._metrics.add(metric.REQUEST_SETBACKS, labels)

    def _readings(self) -> Iterator[Reading]:
        for gauge, time in zip((metric.FIRST_ARRIVAL, metric.LAST_END), self._period or (), strict=False):
            yield gauge, (), self._metrics.clock.steady(time) / 1e9


def _parts(request: Request) -> dict[str, float]:
    account = request.whole_account
    return {part: amount / 1e9 for part, amount in account.parts.items()} if account else {}
