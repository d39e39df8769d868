"""What a search aims for. Each goal gives an outcome a cost, and lower is better."""

import math
from collections.abc import Sequence

from otel_llm_inference.report.analysis.objectives import Objective
from otel_llm_inference.report.analysis.tuning.outcome import DURATION, TPOT, TTFT, Outcome
from otel_llm_inference.report.analysis.tuning.predictor import Predictor

MIN_MARGIN = 0.1
# Each figure's weight, and the seconds below which nobody would notice it change. TPOT moves least, so it weighs most.
_BALANCE = (TTFT, 50, 0.5, 0.1), (TTFT, 95, 1, 0.1), (TPOT, 50, 1, 0.001), (TPOT, 95, 2, 0.001), (DURATION, 95, 1, 0.1)
# Of throughput. A server's falls only once it cannot keep up, and then its queue grows for as long as the load lasts.
_OFFLINE_WEIGHT, _SERVER_WEIGHT = 4, 12
WORTHWHILE = 0.4  # a fall in cost: about a third off TTFT p95, 13% off TPOT, or 10% more throughput for an offline job
NEGLIGIBLE = 0.15


def balance(outcome: Outcome, is_offline: bool) -> float:
    """With no objective, a server should answer sooner on the whole, and an offline job should end sooner."""
    slowness = -math.log(outcome.throughput.requests_per_second)
    if is_offline:
        return _OFFLINE_WEIGHT * slowness
    latency = sum(weight * math.log(outcome.percentile(kind, at) + floor) for kind, at, weight, floor in _BALANCE)
    return latency + _SERVER_WEIGHT * slowness


class Targets:
    """Objectives, each with a margin for the prediction's error."""

    def __init__(self, predictor: Predictor, objectives: Sequence[Objective]) -> None:
        self.objectives = objectives
        self.margins = [
            max([MIN_MARGIN, *(-it.error for it in predictor.checks if it.kind == each.kind and it.percent == 95)])
            for each in objectives
        ]
        checks = {each: predictor.check(each.kind, each.percent) for each in objectives}
        # Where the recording missed an objective and its replay meets it, the recording is right.
        self._understated = {
            each: it for each, it in checks.items() if it and it.recorded > each.seconds >= it.replayed
        }
        self.missed_checks = [*self._understated.values()]

    def expected(self, outcome: Outcome, objective: Objective) -> float:
        """The figure that is held against the objective."""
        check = self._understated.get(objective)
        return outcome.percentile(objective.kind, objective.percent) / (1 + check.error if check else 1)

    def _ratios(self, outcome: Outcome) -> list[float]:
        return [self.expected(outcome, each) / max(1e-9, each.seconds) for each in self.objectives]

    def are_met(self, outcome: Outcome) -> bool:
        return all(each <= 1 for each in self._ratios(outcome))

    def shortfall(self, outcome: Outcome) -> float:
        """0 if all are met with their margins. Otherwise it grows with each miss, and with the worst most."""
        pairs = zip(self._ratios(outcome), self.margins, strict=True)
        misses = [math.log(max(1, ratio / (1 - margin))) for ratio, margin in pairs]
        return sum(misses) + max(misses, default=0)
