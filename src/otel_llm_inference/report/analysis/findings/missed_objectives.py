"""Objectives that were missed, where the time went, and what would meet them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from otel_llm_inference.report import labels
from otel_llm_inference.report.analysis import advisor as advising
from otel_llm_inference.report.analysis import remedies
from otel_llm_inference.report.analysis.advisor import Advisor
from otel_llm_inference.report.analysis.finding import About, Finding
from otel_llm_inference.report.analysis.objectives import Objective, Result
from otel_llm_inference.report.model.figures.latency import KINDS
from otel_llm_inference.report.model.first_token import time_before_first_token
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.wording import counted, duration, precise, shortened
from otel_llm_inference.schema import parts

_MAX_SPLIT = 500  # requests whose time is split at the first token, spread evenly over those that went over
_WHEN = {KINDS["ttft"]: " before the first token", KINDS["tpot"]: " after the first token"}
_EXPLAIN = "`otel-llm-inference explain ID RECORDING` says what held it up."


def missed(advisor: Advisor) -> Finding | None:
    """One that cannot be measured is missed, so that a gate never passes on no data."""
    recorded = advisor.recorded
    if not (results := [each for each in advisor.judgement.results if not each.is_met]):
        return None
    lines = [f"{each.objective.kind.label} p{each.objective.percent:g} {_why_missed(each)}" for each in results]
    summary = f"{counted(len(results), 'objective')} missed: {'; '.join(lines)}."
    evidence: list[str] = []
    advice, part = "See the findings beside this one.", None
    strictest = {it.objective.kind: it.objective for it in sorted(results, key=lambda it: -it.objective.seconds)}
    for objective in strictest.values():
        if over := [each for each in recorded.requests if not each.outcome and objective.is_broken_by(each)]:
            spent = _spent(recorded, objective, over)
            evidence.append(_went_over(recorded, objective, over, spent))
            lost, seconds = parts.largest_loss(spent)
            if not part and remedies.has_remedy(lost) and seconds >= parts.NOTABLE_SHARE * spent.total():
                part = lost
            advice = remedies.remedy(recorded, part) if part else _EXPLAIN
    if all(each.is_undecided for each in results):
        advice, part = "Put the limit on a bucket's bound, or record with `run` and trace every request.", None
    found = Finding("slo", "warning", summary, evidence, advice, len(results), waiting=math.inf, part=part)
    if (plan := advisor.plan) is None or plan.targets.are_met(plan.predictor.backtest):
        return found
    if plan.targets.are_met(plan.outcome):
        return replace(found, advice=advising.said(plan).text, plan=plan)
    if plan.predictor.pace:  # slowdowns may be all that stands in the way
        return found
    advice = "In a replay, no setting and no number of replicas meets them. Relax them, or use a faster model or GPU."
    return replace(found, advice=advice, part=None)


def _spent(recorded: Recorded, objective: Objective, over: Sequence[Request]) -> Counter[str]:
    """By part, in the stretch of these requests' lives that the objective is about."""
    spent: Counter[str] = Counter()
    for request in over[:: math.ceil(len(over) / _MAX_SPLIT)]:
        before = Counter(time_before_first_token(recorded, request) if objective.kind in _WHEN else {})
        spent += before if objective.kind is KINDS["ttft"] else Counter(request.parts) - before
    return spent


def _went_over(recorded: Recorded, objective: Objective, over: Sequence[Request], spent: Counter[str]) -> str:
    kind, noun = objective.kind, "request" if recorded.census.is_all_traced else "traced request"
    worst = max(over, key=lambda each: (kind.of_request and kind.of_request(each)) or 0)
    line = f"{counted(len(over), noun)} went over the limit for {kind.label}, and {shortened(worst.id)} by most."
    largest = labels.time_by_part(spent, most=3)
    return About(line + (f" Of their time{_WHEN.get(kind, '')}, they spent {largest}." if largest else ""), worst)


def _why_missed(result: Result) -> str:
    limit, (low, high) = duration(result.objective.seconds), result.bounds
    if result.measured is None and result.unserved:
        return f"was never reached, as {result.unserved:.0%} of requests failed or were abandoned"
    if result.measured is None:
        return "is not in this recording"
    if not result.is_undecided:
        words = precise if duration(result.measured) == limit else duration  # a narrow miss needs more figures
        return f"was {words(result.measured)}, against {words(result.objective.seconds)}"
    if high == math.inf:
        return f"cannot be shown to be within {limit} without every request's span"
    return f"cannot be shown to be within {limit}, as buckets only put it between {precise(low)} and {precise(high)}"
