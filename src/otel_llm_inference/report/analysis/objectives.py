"""Latency objectives such as `ttft.p95=500ms`, and the goodput that they give."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from otel_llm_inference.report.model.distribution import Range
from otel_llm_inference.report.model.figures import latency
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.schema.outcomes import is_clients_fault

_FORM = re.compile(r"([a-z_0-9]+)\.p(\d{1,3}(?:\.\d{1,6})?)\s*=\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*(ms|s)", re.ASCII)
_KINDS = latency.KINDS | {each.name: each for each in latency.KINDS.values()} | {"e2el": latency.KINDS["duration"]}


class Objective(NamedTuple):
    """A limit on one percentile of one latency."""

    text: str
    kind: latency.Kind
    percent: float
    seconds: float

    def is_broken_by(self, request: Request) -> bool:
        return self.kind.is_over(request, self.seconds)


class Result(NamedTuple):
    """What a run measured for one objective."""

    objective: Objective
    measured: float | None
    bounds: Range  # of the true figure. They differ where it is read from buckets, and are infinite where unknown
    unserved: float = 0  # the share that were abandoned, aborted past the limit, or failed by no fault of theirs

    @property
    def is_met(self) -> bool:
        return self.bounds.high <= self.objective.seconds

    @property
    def is_undecided(self) -> bool:
        return self.bounds.low < self.objective.seconds < self.bounds.high


class Goodput(NamedTuple):
    """The requests that met every objective, as a share and as a rate."""

    share: float  # of requests: those that are known to have succeeded, each within every objective's limit
    requests_per_second: float
    max_share: float  # larger where requests were not traced, and the metrics leave some in doubt


class Judgement(NamedTuple):
    """The results of all the objectives that were given."""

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


def _result(recorded: Recorded, objective: Objective) -> Result:
    # Bad requests are left out altogether, or a flood of them would hide the failures among the rest.
    bad = sum(count for error, count in recorded.census.errors.items() if is_clients_fault(error))
    unserved = recorded.latency.unserved(objective.kind, objective.seconds)
    shares = [min(1, each / max(1, recorded.request_count - bad)) for each in unserved]
    best, worst = (objective.percent / (1 - each) if each < 1 else math.inf for each in shares)
    if best > 100 or (found := recorded.latency.distribution(objective.kind)) is None:
        return Result(objective, None, Range(math.inf, math.inf), shares[0])
    bounds = Range(found.bounds(best).low, found.bounds(worst).high if worst <= 100 else math.inf)
    return Result(objective, found.percentile(best), bounds, shares[0])


def strictest(objectives: Sequence[Objective]) -> dict[latency.Kind, float]:
    """The lowest limit on each latency."""
    return {each.kind: each.seconds for each in sorted(objectives, key=lambda each: -each.seconds)}


def judge(recorded: Recorded, objectives: Sequence[Objective]) -> Judgement:
    results = [_result(recorded, each) for each in objectives]
    rate = recorded.traffic.throughput if any(each.kind.of_request for each in objectives) else None
    if not rate or not (total := recorded.request_count):
        return Judgement(results)
    low, high = recorded.latency.within(strictest(objectives))
    return Judgement(results, Goodput(low / total, low / rate.seconds, high / total))
