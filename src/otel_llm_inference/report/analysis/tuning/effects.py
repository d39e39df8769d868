"""What a change wins and what it costs, in words."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from otel_llm_inference.report.analysis.objectives import Objective
from otel_llm_inference.report.analysis.tuning.outcome import DURATION, ITL, TPOT, TTFT, Outcome
from otel_llm_inference.report.analysis.tuning.settings import as_flags
from otel_llm_inference.report.analysis.tuning.tuner import Plan
from otel_llm_inference.report.model.figures.latency import Kind
from otel_llm_inference.report.wording import counted, precise, rate

MIN_CHANGE = 0.05  # a smaller one is within a prediction's error
_MAX_NAMED = 2  # gains, and as many prices, beside those of the objectives
_USUAL: tuple[tuple[Kind, float], ...] = (TTFT, 95), (TPOT, 95), (DURATION, 95), (TTFT, 50), (TPOT, 50), (ITL, 99)


class Effect(NamedTuple):
    """One figure before and after a change."""

    words: str
    worsening: float  # the factor by which it got worse. Below 1 is a gain
    is_objective: bool = False


def _effects(before: Outcome, after: Outcome, objectives: Sequence[Objective], is_offline: bool) -> Iterator[Effect]:
    old, new = before.throughput.requests_per_second, after.throughput.requests_per_second
    throughput = Effect(f"throughput from {rate(old)} to {rate(new)} requests/s", old / new)
    if is_offline:
        yield throughput
    wanted = [(each.kind, each.percent) for each in objectives]
    for kind, percent in dict.fromkeys([*wanted, *_USUAL]):
        if old := before.percentile(kind, percent):
            new = after.percentile(kind, percent)
            words = f"{kind.label} p{percent:g} from {precise(old)} to {precise(new)}"
            yield Effect(words, new / old, (kind, percent) in wanted)
    if not is_offline:
        yield throughput


def described(plan: Plan) -> str:
    """Two sentences: the gain, and the price. Both are set against the unchanged replay, so its error is no gain."""
    predictor = plan.predictor
    asked = plan.targets.objectives, predictor.source.is_offline
    found = [*_effects(predictor.backtest, plan.outcome, *asked)]
    if predictor.pace:
        # A larger batch spreads a short slowdown over more requests, which can make a price look like a gain.
        runs = predictor.at_usual_pace({}), predictor.at_usual_pace(plan.changes, plan.load, plan.replicas)
        pairs = zip(found, _effects(*runs, *asked), strict=True)
        found = [each for each, usual in pairs if not each.worsening < 1 < usual.worsening - MIN_CHANGE]

    def named(effects: list[Effect]) -> list[str]:
        return [each.words for each in effects[: max(_MAX_NAMED, sum(each.is_objective for each in effects))]]

    gains = named([each for each in found if each.worsening < 1 - MIN_CHANGE])
    prices = [counted(plan.replicas - 1, "more engine")] if plan.replicas > 1 else []
    prices += named([each for each in found if each.worsening > 1 + MIN_CHANGE])
    gain, price = ", and ".join(gains) or "under 5%", ", and ".join(prices) or "no latency rises by 5%"
    return f"Predicted gain: {gain}. Price: {price}."


def action(plan: Plan) -> str:
    """What to do, without a full stop."""
    now = plan.predictor.settings.now
    flags = " and ".join(f"{as_flags({name: it})} (now {now(name) or 'off'})" for name, it in plan.changes.items())
    if plan.replicas == 1:
        return f"Set {flags}"
    return f"Spread the load over {plan.replicas} replicas" + (f", each with {flags}" if flags else "")
