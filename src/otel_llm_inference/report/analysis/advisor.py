"""One plan for all that a recording's requests lost to the scheduler, so that no two fixes contradict each other."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from otel_llm_inference.report.analysis import remedies
from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.analysis.objectives import NO_OBJECTIVES, Judgement
from otel_llm_inference.report.analysis.tuning import effects, goals, tuner
from otel_llm_inference.report.analysis.tuning.outcome import TPOT, Outcome
from otel_llm_inference.report.analysis.tuning.predictor import SEARCHED_REQUESTS, Predictor
from otel_llm_inference.report.analysis.tuning.search import Search
from otel_llm_inference.report.analysis.tuning.settings import Changes
from otel_llm_inference.report.analysis.tuning.tuner import Plan
from otel_llm_inference.report.model import replayable
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.replayable import NotReplayable
from otel_llm_inference.report.model.requests import Request

UNTESTED = " [untested]"
_RELIEF = 0.75  # what is left of a wait, if a change is to count as its fix
_TPOT_RELIEF = 0.9


class Fix(NamedTuple):
    """Advice that was tested by replay. It has no plan if nothing that was tried helps."""

    text: str
    plan: Plan | None = None


class Advisor:
    """The author of the advice for one recording. It replays nothing until it is asked."""

    def __init__(self, recorded: Recorded, judgement: Judgement = NO_OBJECTIVES) -> None:
        self.recorded, self.judgement = recorded, judgement
        self.no_prediction: str | None = None
        self._fixes: dict[str, Fix | None] = {}

    @cached_property
    def unchanged(self) -> Plan | None:
        """The run as it was, if a replay reproduces it."""
        if self.recorded.imbalance.is_main_cause:  # a replay of the busy one would find that it needs a replica
            return None
        try:
            predictor = Predictor(replayable.of(self.recorded), SEARCHED_REQUESTS)
            targets = goals.Targets(predictor, [each.objective for each in self.judgement.results])
            predictor.verify(targets.missed_checks)
            return Plan(predictor, {}, 1, 1, predictor.predict({}), targets)
        except NotReplayable as error:
            self.no_prediction = str(error)
            return None

    @cached_property
    def plan(self) -> Plan | None:
        """What meets the objectives that were missed, or else serves the load best without breaking any."""
        if not (now := self.unchanged):
            return None
        predictor, targets = now.predictor, now.targets
        if not all(each.is_met for each in self.judgement.results):
            found = tuner.solve(predictor, tuner.Question(objectives=targets.objectives)).plan
            if found and targets.are_met(found.outcome):
                return found
            targets = goals.Targets(predictor, ())
        replicas, (changes, outcome) = tuner.balanced(predictor, targets, Search(predictor, targets, {}))
        return replace(now, changes=changes, replicas=replicas, outcome=outcome)

    def advice(self, part: str, request: Request | None = None) -> str:
        """For the time that this request lost in that part."""
        if remedies.is_due_to_runaways(self.recorded, part, request):
            return remedies.END_RUNAWAYS
        fix = self.fix(part, request)
        return fix.text if fix else remedies.remedy(self.recorded, part, request) + UNTESTED

    def fix(self, part: str, request: Request | None = None) -> Fix | None:
        """None if a replay cannot say."""
        if not (remedies.is_the_schedulers(self.recorded, part, request) and self.plan):
            return None
        if part not in self._fixes:
            self._fixes[part] = self._fix(self.plan, part)
        return self._fixes[part]

    def _fix(self, plan: Plan, part: str) -> Fix | None:
        predictor = plan.predictor
        if _relieves(predictor.backtest, plan.outcome, part):
            return said(plan)
        if part == "prefill":  # the finding on the prefix cache has the hit rates of larger pools, and of offloading
            return None
        pool = predictor.settings.larger_pool(2) if part in remedies.FOR_BLOCKS else {}
        if pool and (larger := _varied(plan, pool, 1)) and _relieves(predictor.backtest, larger.outcome, part):
            # Only the operator knows where that memory can come from, so this names no number of blocks to set.
            return Fix(f"{Flags(self.recorded).more_cache()}, to hold twice the tokens. {_effects(larger)}", larger)
        spread = _varied(plan, plan.changes, plan.replicas * 2)
        if spread and _relieves(predictor.backtest, spread.outcome, part):
            trade = "No setting lessens this without a greater loss elsewhere, as `otel-llm-inference tune` shows."
            return Fix(f"{trade} {said(spread).text}", spread)
        won = "a tenth off TPOT p95" if part == "interference" else "a quarter off this wait"
        nothing = f"In a replay, no setting worth its price takes {won}, and nor do twice the replicas."
        return Fix(nothing) if spread else None


def said(plan: Plan) -> Fix:
    return Fix(f"{effects.action(plan)}. {_effects(plan)}", plan)


def _effects(plan: Plan) -> str:
    cautions = (
        plan.predictor.source.waits_for_answers and "Clients seemed to wait for answers, so expect a smaller gain.",
        plan.is_narrow and "It meets the objectives with little margin.",
        plan.predictor.settings.sharing_caution(plan.changes, plan.load, plan.replicas),
    )
    return " ".join([effects.described(plan), *(each for each in cautions if each)])


def _varied(plan: Plan, changes: Changes, replicas: int) -> Plan | None:
    try:
        return replace(plan, changes=changes, replicas=replicas, outcome=plan.predictor.predict(changes, 1, replicas))
    except NotReplayable:
        return None


def _relieves(before: Outcome, after: Outcome, part: str) -> bool:
    if part == "interference":
        return after.percentile(TPOT, 95) < _TPOT_RELIEF * before.percentile(TPOT, 95)
    if part == "prefill":
        return after.cached_tokens * _RELIEF > before.cached_tokens
    if part == "preempted" and before.preemptions:
        return after.preemptions < _RELIEF * before.preemptions
    return after.waited.total() < _RELIEF * before.waited.total()
