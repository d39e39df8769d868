"""Latency, throughput and the hit rate, as the terminal and the page lead with them."""

from collections.abc import Iterator
from typing import NamedTuple

from otel_llm_inference.report.analysis import verdict
from otel_llm_inference.report.analysis.finding import Finding
from otel_llm_inference.report.analysis.objectives import Judgement
from otel_llm_inference.report.model.figures import latency
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.wording import duration, precise, rate, share

_CLOSE = 1.05  # the buckets of `run` are nearer than this


class Headline(NamedTuple):
    """The table of latencies, and the lines under it."""

    columns: list[str]
    rows: list[tuple[str, list[str]]]
    lines: list[tuple[str, list[str]]]


def of(recorded: Recorded, findings: list[Finding], judgement: Judgement) -> Headline:
    found = recorded.latency.distributions()
    rows = [
        (
            kind.label,
            ["~" * it.is_rough + precise(value) for value in (*map(it.percentile, latency.PERCENTILES), it.mean)],
        )
        for kind, it in found.items()
    ]
    lines = [("Throughput", list(_throughput(recorded))), ("Objectives", list(_objectives(recorded, judgement)))]
    lines += verdict.lines(recorded, findings, judgement)
    if any(each.is_rough for each in found.values()):
        lines.insert(0, ("", ["~ is an estimate, from wide buckets or a sample of requests"]))
    return Headline([*(f"p{each}" for each in latency.PERCENTILES), "mean"], rows, [each for each in lines if each[1]])


def _throughput(recorded: Recorded) -> Iterator[str]:
    parts = []
    if found := recorded.traffic.throughput:
        tokens = f"{rate(found.output_tokens_per_second)} output tokens/s"
        parts.append(f"{rate(found.requests_per_second)} requests/s and {tokens} over {duration(found.seconds)}")
    if (hits := recorded.traffic.hit_rate) is not None:
        parts.append(f"prefix-cache hit rate {hits:.0%}")
    if parts:
        yield "; ".join(parts)


def _objectives(recorded: Recorded, judgement: Judgement) -> Iterator[str]:
    for each in judgement.results:
        measured = "not measured" if each.measured is None else precise(each.measured)
        measured = "~" * (each.measured is not None and each.bounds.high > each.bounds.low * _CLOSE) + measured
        measured += f"; {share(each.unserved, 1)} failed or were abandoned" if each.unserved else ""
        verdict = "met" if each.is_met else "NOT SHOWN TO BE MET" if each.is_undecided else "MISSED"
        yield f"{each.objective.text}: {verdict}, {measured}"
    if good := judgement.goodput:
        floor, ceiling = ("at least ", f" to {good.max_share:.1%}") if good.max_share > good.share else ("", "")
        part = f"{good.share:.1%}{ceiling}{' of those traced' * recorded.may_be_sample}"
        yield f"goodput {floor}{rate(good.requests_per_second)} requests/s: {part} succeeded within the limits"
