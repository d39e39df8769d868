"""The queue and the throughput over time, each as a value for every one of a few hundred intervals."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from otel_llm_inference.report.model.figures import throughput
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import EngineKey

INTERVALS = 300
HELD_NS = 600_000_000  # a busy engine is sampled more often, so after this long the next sample says more


class Gauges(NamedTuple):
    """The readings of the pool and the queues, each with its time and its engine."""

    active_blocks: list[tuple[int, EngineKey, int]]
    waiting_requests: list[tuple[int, EngineKey, int]]
    running_requests: list[tuple[int, EngineKey, int]]


def build(
    requests: list[Request],
    is_all_traced: bool,
    gauges: Gauges,
    pauses: Iterable[throughput.Pause],
    origin: int,
    length: float,
) -> dict[str, Any]:
    width = length / INTERVALS * 1e9

    def mean(stretches: Iterable[tuple[int, int, float]]) -> list[float]:
        """Each stretch has its value from its start until its end."""
        whole, partial = [0.0] * (INTERVALS + 2), [0.0] * (INTERVALS + 2)
        for start, end, value in stretches:
            first, last = (start - origin) / width, (end - origin) / width
            if not 0 <= first <= last <= INTERVALS:
                first, last = min(INTERVALS, max(0, first)), min(INTERVALS, max(0, last))
            a, b = int(first) + 1, int(last) + 1
            partial[a - 1] += value * (a - first)
            partial[b - 1] -= value * (b - last)
            whole[a] += value
            whole[b] -= value
        return [round(max(0, a + b), 2) for a, b in zip(accumulate(whole), partial, strict=True)][:INTERVALS]

    def sampled(points: Sequence[tuple[int, EngineKey, int]]) -> list[float] | None:
        last: dict[EngineKey, tuple[int, int]] = {}
        stretches = []
        for time, engine, value in points:
            since, before = last.get(engine, (time, 0))
            until = min(time, since + HELD_NS)
            stretches += [(since, until, before), (until, time, value)]
            last[engine] = time, value
        return (
            mean([*stretches, *((time, origin + round(length * 1e9), value) for time, value in last.values())])
            if points
            else None
        )

    # A sample may favour slow requests, so it is never scaled up to stand for all of them.
    phases = [phase for each in requests for phase in each.phases] if is_all_traced else []

    def in_phases(*names: str) -> list[float] | None:
        return mean((it.start, it.end, 1) for it in phases if it.name in names) if phases else None

    edges = [origin + round(width * at) for at in range(INTERVALS + 1)]
    return {
        "times": [round(length * at / INTERVALS, 6) for at in range(INTERVALS)],
        "waiting": in_phases("queue", "preempted") if is_all_traced else sampled(gauges.waiting_requests),
        "running": in_phases("prefill", "decode") if is_all_traced else sampled(gauges.running_requests),
        "output": throughput.between(edges, requests, pauses) if phases else None,
    }
