"""What `tune` found, in a terminal and as JSON."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from rich.console import Console

from otel_llm_inference.report.analysis.tuning import effects, overload, search
from otel_llm_inference.report.analysis.tuning.goals import Targets
from otel_llm_inference.report.analysis.tuning.outcome import DURATION, ITL, TPOT, TTFT, Outcome
from otel_llm_inference.report.analysis.tuning.predictor import Predictor
from otel_llm_inference.report.analysis.tuning.search import Trial
from otel_llm_inference.report.analysis.tuning.settings import as_flags
from otel_llm_inference.report.analysis.tuning.tuner import Answer, Plan
from otel_llm_inference.report.model.figures.latency import KINDS, PERCENTILES
from otel_llm_inference.report.output.terminal import plain, show_row, show_sections
from otel_llm_inference.report.wording import counted, moment, precise, rate, timestamp

FORMAT, VERSION = "otel-llm-inference.tuning", 1
_ROWS = (TTFT, 50), (TTFT, 95), (TPOT, 50), (TPOT, 95), (ITL, 99), (DURATION, 50), (DURATION, 95)
_WIDTHS = 10, 11, 8, 14, 9
_MAX_TRADES = 8
LEGEND = '"recorded" was measured. "replayed" simulates the same run, so "error" shows how far to trust the simulation.'


def show(console: Console, answer: Answer) -> None:
    console.print(plain(_verdict(answer), "bold"))
    if (plan := answer.plan) and plan.changes:  # on one line, however long, so that it can be pasted
        console.print()
        console.print(plain(f"{'Flags':<11}", "green") + plain(as_flags(plan.changes)), soft_wrap=True)
    if answer.predictor:
        console.print()
        _show_lines(console, (_line(*row) for row in table(answer.predictor, plan)))
        console.print(plain(LEGEND, "dim"))
        console.print()
        show_row(console, plain("Replayed", "dim"), stretch(answer.predictor))
    if plan:
        closest = [_closest(answer, answer.closest, plan.targets)] if answer.closest else []
        show_sections(console, sections(plan, closest))
    if len(answer.trade) > 1:
        console.print()
        _show_lines(console, _trade(answer.trade, " on one engine" * bool(plan and plan.replicas > 1)))


def sections(plan: Plan, closest: Sequence[str] = ()) -> list[tuple[str, list[str]]]:
    """What follows the table, as headings with their lines. A heading may have none."""
    return [
        ("Objectives", [*_objectives(plan)]),
        ("Headroom", [*_headroom(plan)]),
        ("Capacity", [*_capacity(plan)]),
        ("Closest", [*closest]),
        *(("Caution", [each]) for each in plan.cautions()),
    ]


def _show_lines(console: Console, lines: Iterator[str]) -> None:
    for at, line in enumerate(lines):
        console.print(plain(line.rstrip(), "" if at else "dim"), soft_wrap=True)


def _verdict(answer: Answer) -> str:
    question = answer.question
    if not (plan := answer.plan):
        return f"No prediction. {answer.no_prediction}"
    action = effects.action(plan)
    load = "" if plan.load == 1 else f" at {plan.load:g} times the load"
    on = "" if question.replicas == 1 else f" on {question.replicas} replicas"
    no_setting = f"With {as_flags(question.changes)}, no setting" if question.changes else "No setting"
    if plan.out_of_reach:
        no_setting += " that this recording can predict"
    if answer.closest and plan.replicas == question.replicas:
        return f"{no_setting} meets the objectives{load}{on}, and nor do {search.MAX_REPLICAS} replicas."
    if answer.closest:
        return f"{no_setting} meets the objectives{load}{on or ' on one engine'}. {action}."
    if question.objectives and plan.changes == question.changes:
        return f"The objectives are met{load}{on} with {'these settings' if plan.changes else 'no change'}."
    if question.objectives:
        return f"{action} to meet the objectives{load}."
    if question.is_open and plan.replicas > 1:
        return f"{_overload(plan.predictor)}{action}. {effects.described(plan)}"
    if question.is_open and not plan.changes:
        return "No setting that a replay models would serve this load clearly better."
    if not question.is_open and plan.load != 1:  # the figures before and after are of different loads
        return f"Predicted{load}{on}{' with these settings' * bool(plan.changes)}:"
    said = effects.described(plan)
    return f"{action}. {said}" if question.is_open else said


def _overload(predictor: Predictor) -> str:
    served = predictor.capacity({})
    return overload.described(predictor.arrival_rate, served) + " " if served else ""


def table(predictor: Predictor, plan: Plan | None) -> Iterator[tuple[str, list[str]]]:
    """Each row's label and cells. The first row has the headings."""
    runs = [predictor.recorded, predictor.backtest]
    runs += [plan.outcome] if plan and plan.outcome is not predictor.backtest else []
    yield "", ["recorded", "replayed", "error", "predicted", "change"][: 2 * len(runs) - 1]
    for kind, percent in _ROWS:
        if predictor.backtest.count(kind):
            yield f"{kind.label} p{percent}", _cells([each.percentile(kind, percent) for each in runs], precise)
    yield "Requests/s", _cells([each.throughput.requests_per_second for each in runs], rate)


def _cells(values: list[float], words: Callable[[float], str]) -> list[str]:
    """Each figure, and after each but the first how it differs from the one before."""
    cells = [words(values[0]) if values[0] else "-"]
    for old, new in pairwise(values):
        cells += [words(new), _change(old, new) if old else ""]
    return cells


def _line(label: str, cells: list[str]) -> str:
    return f"{label:<14}" + "".join(f" {cell:>{width - 1}}" for cell, width in zip(cells, _WIDTHS, strict=False))


def _change(old: float, new: float) -> str:
    return f"{round(100 * (new / old - 1)):+,}%" if new < 10 * old else f"x{new / old:,.0f}"


def stretch(predictor: Predictor) -> str:
    source, requests = predictor.source, predictor.requests
    text, first, last = counted(len(requests), "request"), moment(requests[0].start), moment(requests[-1].start)
    if len(requests) < (total := sum(each.is_measured for each in source.scenario.jobs)):
        text = f"the busiest {len(requests):,} of {total:,} requests, from {first:%H:%M:%S} to {last:%H:%M:%S} UTC"
    elif any(each.is_at_edge for each in source.requests):
        text += f", which arrived from {first:%H:%M:%S} to {last:%H:%M:%S} UTC"
    if source.engines > 1:
        text += f", of the busiest of {source.engines} engines. Rates and replicas are for each of them"
    return text


def _objectives(plan: Plan) -> Iterator[str]:
    for each in plan.targets.objectives:
        value = plan.targets.expected(plan.outcome, each)
        how = " allowing for the replay's error" * (value != plan.outcome.percentile(each.kind, each.percent))
        yield f"{each.text}: {'met' if value <= each.seconds else 'MISSED'}, with a predicted {precise(value)}{how}"


def _closest(answer: Answer, trial: Trial, targets: Targets) -> str:
    found = (
        f"{it.kind.label} p{it.percent:g} {precise(targets.expected(trial.outcome, it))}" for it in targets.objectives
    )
    on = "one engine" if answer.question.replicas == 1 else f"{answer.question.replicas} replicas"
    return f"on {on}, with {as_flags(trial.changes) or 'no change'}, the prediction is {', '.join(found)}"


def _headroom(plan: Plan) -> Iterator[str]:
    if found := plan.headroom:
        limit = f"{found.load:.2f} times the recorded load"
        yield (
            f"the objectives are predicted to hold at {limit}, and more cannot be predicted"
            if found.is_at_least
            else f"the objectives are predicted to hold up to {limit}"
        )
    elif plan.targets.objectives:
        yield "none: the objectives would be missed even when the engine is nearly idle"


def _capacity(plan: Plan) -> Iterator[str]:
    if plan.capacity and not plan.predictor.source.is_offline:
        arriving = rate(plan.predictor.arrival_rate * plan.load)
        on = f" on {plan.replicas} replicas" if plan.replicas > 1 else " after this change" * bool(plan.changes)
        yield f"{arriving} requests/s arrive, and the predicted capacity{on} is {rate(plan.capacity)} requests/s"


def _trade(trials: list[Trial], where: str) -> Iterator[str]:
    yield f"{'Trade-offs':<11}{'TTFT p95':>9}{'TPOT p95':>11}{'Requests/s':>12}   predicted{where} with"
    for trial in trials[:_MAX_TRADES]:
        ttft, tpot = (precise(trial.outcome.percentile(kind, 95)) for kind in (TTFT, TPOT))
        served = rate(trial.outcome.throughput.requests_per_second)
        yield f"{'':<11}{ttft:>9}{tpot:>11}{served:>12}   {as_flags(trial.changes) or 'no change'}"


def figures(outcome: Outcome) -> dict[str, Any]:
    latency = {
        kind.name: {f"p{each}": outcome.percentile(kind, each) for each in PERCENTILES}
        | {"mean": outcome.mean(kind), "count": count, "source": "replay" if outcome.replays else "spans"}
        for kind in KINDS.values()
        if (count := outcome.count(kind))
    }
    return {"latency": latency, "throughput": outcome.throughput._asdict()}


def prediction(plan: Plan) -> dict[str, Any]:
    """What a finding's advice would do."""
    before, after = figures(plan.predictor.backtest), figures(plan.outcome)
    return {"settings": dict(plan.changes), "replicas": plan.replicas, "backtest": before, "predicted": after}


def _trial(trial: Trial) -> dict[str, Any]:
    return {"settings": dict(trial.changes), **figures(trial.outcome)}


def as_json(answer: Answer) -> dict[str, Any]:
    plan, predictor = answer.plan, answer.predictor
    changes, headroom = plan.changes if plan else answer.question.changes, plan and plan.headroom
    return {
        "format": FORMAT,
        "version": VERSION,
        "settings": dict(changes),
        "flags": as_flags(changes),
        "load": answer.question.load,
        "replicas": plan and (plan.replicas if plan.targets.are_met(plan.outcome) else None),
        "predicted": plan and figures(plan.outcome) | {"preemptions": plan.outcome.preemptions},
        "no_prediction": answer.no_prediction,
        "meets_objectives": answer.meets_objectives,
        "headroom": headroom and headroom.load,
        "headroom_is_at_least": headroom and headroom.is_at_least,
        "capacity": plan and plan.capacity,
        "cautions": [*plan.cautions()] if plan else [],
        "backtest": predictor and figures(predictor.backtest) | _errors(predictor),
        "recorded": predictor and figures(predictor.recorded) | {"start": timestamp(predictor.requests[0].start)},
        "closest": answer.closest and _trial(answer.closest),
        "trade": [*map(_trial, answer.trade)],
    }


def _errors(predictor: Predictor) -> dict[str, Any]:
    errors: dict[str, dict[str, float]] = {}
    for each in predictor.checks:
        errors.setdefault(each.kind.name, {})[f"p{each.percent}"] = each.error
    return {"errors": errors, "passed": all(each.has_passed for each in predictor.checks)}
