"""The page's predictions: latency against load, and the figures before and after each fix that a replay tested."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from otel_llm_inference.report.analysis.advisor import Advisor
from otel_llm_inference.report.analysis.finding import Finding
from otel_llm_inference.report.analysis.tuning import effects, load_curve, tuner
from otel_llm_inference.report.analysis.tuning.outcome import TPOT, TTFT, Outcome
from otel_llm_inference.report.analysis.tuning.tuner import Plan
from otel_llm_inference.report.output import tuning
from otel_llm_inference.report.output.page import load_chart
from otel_llm_inference.report.wording import listed

# To prepare a replay takes about a tenth of a report's time, which is seconds for a larger recording than this.
MAX_UNASKED_REQUESTS = 20_000
_UNASKED = "A recording this large is charted against load only if it has a tested fix, or if you give `--slo`."
_OFFLINE = "The engine ran as a library, with no API server, so there is no chart of latency against load."


class Setup(NamedTuple):
    """The recorded settings, or those of one fix, with what `tune` prints for them."""

    name: str
    title: str
    findings: list[Finding]  # that have this fix
    table: list[tuple[str, list[str]]]
    sections: list[tuple[str, list[str]]]


class Predictions(NamedTuple):
    """The recorded settings come first among the setups. If there are none, the note says why."""

    note: str
    setups: Sequence[Setup] = ()
    charts: Sequence[load_chart.Chart] = ()


def build(advisor: Advisor, findings: list[Finding]) -> Predictions | None:
    if not advisor.recorded.requests:
        return None
    is_asked = advisor.judgement.results or advisor.no_prediction or any(each.plan for each in findings)
    if not is_asked and len(advisor.recorded.requests) > MAX_UNASKED_REQUESTS:
        return Predictions(_UNASKED)
    if not (now := advisor.unchanged):
        why = advisor.no_prediction or tuner.answer(advisor.recorded, tuner.Question()).no_prediction
        return Predictions(f"No prediction. {why}")
    plans, setups = [now], [_setup("Now", "The recorded settings", now, [])]
    for number, (plan, advised) in enumerate(_fixes(findings), 1):
        plans.append(plan)
        setups.append(_setup(f"Fix {number}", _title(plan, advised), plan, advised))
    note = f"{tuning.LEGEND} The replay has {tuning.stretch(now.predictor)}."
    if now.predictor.source.is_offline:
        return Predictions(f"{note} {_OFFLINE}", setups)
    return Predictions(note, setups, [*_charts(plans, [each.name for each in setups])])


def _fixes(findings: list[Finding]) -> Iterator[tuple[Plan, list[Finding]]]:
    """Several findings often have the same fix."""
    same: dict[object, tuple[Plan, list[Finding]]] = {}
    for finding in findings:
        if (plan := finding.plan) and (plan.changes or plan.replicas > 1):
            same.setdefault((frozenset(plan.changes.items()), plan.replicas), (plan, []))[1].append(finding)
    yield from same.values()


def _title(plan: Plan, advised: list[Finding]) -> str:
    """The fix for a small KV cache names no number of blocks, so its title must not."""
    action = effects.action(plan)
    if any(action in each.advice for each in advised):
        return action
    return f"The fix for {listed(each.name for each in advised)}"


def _setup(name: str, title: str, plan: Plan, advised: list[Finding]) -> Setup:
    sections = [(heading, lines) for heading, lines in tuning.sections(plan) if lines]
    return Setup(name, title, advised, [*tuning.table(plan.predictor, plan)], sections)


def _charts(plans: list[Plan], names: list[str]) -> Iterator[load_chart.Chart]:
    """One for each objective, and for TTFT and TPOT if they have none."""
    predictor, targets, loads = plans[0].predictor, plans[0].targets, load_curve.loads(plans)
    curves = [(name, load_curve.of(plan, loads)) for name, plan in zip(names, plans, strict=True)]
    judged = {each.kind for each in targets.objectives}
    wanted = [(each.kind, each.percent, each) for each in targets.objectives]
    for kind, percent, objective in [*wanted, *((kind, 95, None) for kind in (TTFT, TPOT) if kind not in judged)]:
        if not predictor.backtest.count(kind):
            continue
        read = (
            partial(targets.expected, objective=objective)
            if objective
            else partial(Outcome.percentile, kind=kind, percent=percent)
        )
        recorded = predictor.recorded.percentile(kind, percent)
        yield load_chart.build(f"{kind.label} p{percent:g}", curves, read, recorded, objective and objective.seconds)
