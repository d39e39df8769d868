"""What one plan's settings would give under lighter and heavier loads."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from otel_llm_inference.report.analysis.tuning.outcome import Outcome
from otel_llm_inference.report.analysis.tuning.tuner import Plan
from otel_llm_inference.report.model.replayable import NotReplayable

_POINTS = 8
_BEYOND = 1.2  # times the headroom, so that a curve is seen to cross its objective


class Point(NamedTuple):
    """One replay, at a multiple of the recorded load."""

    load: float
    outcome: Outcome
    is_overloaded: bool  # the queue would keep growing, so a longer run would be slower still


def loads(plans: Sequence[Plan]) -> list[float]:
    """Evenly spaced multiples of the recorded load, from light to past where any plan stops being enough."""
    enough = (plan.headroom.load if plan.headroom else _most_load(plan) or 1 for plan in plans)
    top = 2 ** max(1, math.ceil(math.log2(_BEYOND * max(enough))))
    return [top * each / _POINTS for each in range(1, _POINTS + 1)]


def of(plan: Plan, at: Sequence[float]) -> list[Point]:
    """At those loads, the recorded one and the plan's headroom. A load that cannot be predicted has no point."""
    found, most = [], _most_load(plan) or math.inf
    for load in sorted({*at, 1, plan.headroom.load if plan.headroom else 1}):
        with suppress(NotReplayable):
            found.append(Point(load, plan.predictor.predict(plan.changes, load, plan.replicas), load > most))
    return found


def _most_load(plan: Plan) -> float | None:
    return plan.capacity and plan.capacity / plan.predictor.arrival_rate
