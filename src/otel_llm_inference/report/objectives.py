"""Latency objectives such as `ttft.p95=500ms`, and the goodput that they give."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from otel_llm_inference.report import latency
from otel_llm_inference.report.findings.finding import Finding
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.requests import Request
from otel_llm_inference.report.wording import counted, duration, listed, share, shortened
from otel_llm_inference.schema import parts
from otel_llm_inference.schema.statuses import is_clients_fault

_FORM = re.compile(r"([a-z_0-9]+)\.p(\d{1,3}(?:\.\d{1,6})?)\s*=\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*(ms|s)", re.ASCII)
_KINDS = latency.KINDS | {each.name: each for each in latency.KINDS.values()} | {"e2el": latency.KINDS["duration"]}


class Objective(NamedTuple):
    text: str
    kind: latency.Kind
    percent: float
    seconds: float

    def is_broken_by(self, request: Request) -> bool:
        return self.kind.of_request is not None and (self.kind.of_request(request) or 0) > self.seconds


class Result(NamedTuple):
    objective: Objective
    measured: float | None
    unserved: float = 0  # the share that were abandoned, aborted past the limit, or failed by no fault of theirs

    @property
    def is_met(self) -> bool:
        return self.measured is not None and self.measured <= self.objective.seconds


class Goodput(NamedTuple):
    share: float  # of requests: those that succeeded, each within every objective's limit
    requests_per_second: float


class Judgement(NamedTuple):
    results: Sequence[Result] = ()
    goodput: Goodput | None = None


NO_OBJECTIVES = Judgement()


def parse(text: str) -> Objective:
    found = _FORM.fullmatch(text := text.strip().lower())
    if not found or found[1] not in _KINDS or not 0 < float(found[2]) <= 100:
        raise ValueError(
            f"{text[:80]!r} is not like ttft.p95=500ms: ttft, tpot, itl or duration, a percentile, and ms or s."
        )
    return Objective(text, _KINDS[found[1]], float(found[2]), float(found[3]) / (1000 if found[4] == "ms" else 1))


def _is_unserved(request: Request, objective: Objective) -> bool:
    if request.error_type:
        return not is_clients_fault(request.error_type)
    return request.was_abandoned or request.was_unread or objective.is_broken_by(request)


def judge(recorded: Recorded, objectives: Sequence[Objective]) -> Judgement:
    results, requests = [], recorded.requests
    for each in objectives:
        unserved = sum(_is_unserved(it, each) for it in requests if it.outcome) / (len(requests) or 1)
        found = latency.distribution(recorded, each.kind)
        # Those that were not served count as slower than any that was.
        percent = each.percent / (1 - unserved) if unserved < 1 else math.inf
        results.append(Result(each, found.percentile(percent) if found and percent <= 100 else None, unserved))
    if not any(each.kind.of_request for each in objectives) or not (rate := latency.throughput(recorded)):
        return Judgement(results)
    good = sum(not (it.outcome or any(each.is_broken_by(it) for each in objectives)) for it in recorded.requests)
    fraction = good / len(recorded.requests)
    return Judgement(results, Goodput(fraction, fraction * recorded.request_count / rate.seconds))


def finding(recorded: Recorded, judgement: Judgement) -> Finding | None:
    """One that cannot be measured is missed, so that a gate never passes on no data."""
    if not (missed := [each for each in judgement.results if not each.is_met]):
        return None
    lines = [
        f"{it.kind.label} p{it.percent:g} "
        + (_why_not(unserved) if measured is None else f"was {duration(measured)}, against {duration(it.seconds)}")
        for it, measured, unserved in missed
    ]
    over = [
        it for it in recorded.requests if not it.outcome and any(each.objective.is_broken_by(it) for each in missed)
    ]
    evidence, advice = [], "See the findings beside this one."
    if over:
        spent = {part: sum(each.parts.get(part, 0) for each in over) for part in parts.PARTS}
        if all(each.objective.kind.label == "TTFT" for each in missed):
            del spent["decode"]
        largest = [
            f"{part} {share(seconds, sum(spent.values()))}"
            for part, seconds in parts.largest_first(spent)[:3]
            if seconds
        ]
        evidence = [
            f"{counted(len(over), 'request')} went over."
            + (f" Their time: {listed(largest, last=', ')}." if largest else "")
        ]
        worst = max(over, key=lambda it: max((each.objective.kind.of_request or _none)(it) or 0 for each in missed))
        evidence.append(f"The worst was {shortened(worst.id)}.")
        advice = "`otel-llm-inference explain ID RECORDING` says what held it up."
    summary = f"{counted(len(missed), 'objective')} missed: {'; '.join(lines)}."
    return Finding("slo", "warning", summary, evidence, advice, len(missed), waiting=float("inf"))


def _why_not(unserved: float) -> str:
    return (
        f"was never reached, as {unserved:.0%} of requests failed or were abandoned"
        if unserved
        else "is not in this recording"
    )


def _none(request: Request) -> None:
    return None
