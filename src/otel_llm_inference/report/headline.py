"""Latency, throughput and the hit rate, as the terminal and the page lead with them."""

from collections.abc import Iterator
from typing import NamedTuple

from otel_llm_inference.report import latency
from otel_llm_inference.report.objectives import Judgement
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.wording import duration, precise, rate, share


class Headline(NamedTuple):
    columns: list[str]
    rows: list[tuple[str, list[str]]]
    lines: list[tuple[str, list[str]]]


def of(recorded: Recorded, judgement: Judgement) -> Headline:
    found = latency.distributions(recorded)
    rows = [
        (
            kind.label,
            ["~" * it.is_rough + precise(value) for value in (*map(it.percentile, latency.PERCENTILES), it.mean)],
        )
        for kind, it in found.items()
    ]
    lines = [("Throughput", list(_throughput(recorded))), ("Objectives", list(_objectives(judgement)))]
    if any(each.is_rough for each in found.values()):
        lines.insert(0, ("", ["~ is an estimate, from wide buckets or a sample of requests"]))
    return Headline([*(f"p{each}" for each in latency.PERCENTILES), "mean"], rows, [each for each in lines if each[1]])


def _throughput(recorded: Recorded) -> Iterator[str]:
    parts = []
    if found := latency.throughput(recorded):
        tokens = f"{rate(found.output_tokens_per_second)} output tokens/s"
        parts.append(f"{rate(found.requests_per_second)} requests/s and {tokens} over {duration(found.seconds)}")
    if (hits := latency.hit_rate(recorded)) is not None:
        parts.append(f"prefix-cache hit rate {hits:.0%}")
    if parts:
        yield "; ".join(parts)


def _objectives(judgement: Judgement) -> Iterator[str]:
    for each in judgement.results:
        measured = "not measured" if each.measured is None else precise(each.measured)
        measured += f"; {share(each.unserved, 1)} failed or were abandoned" if each.unserved else ""
        yield f"{each.objective.text}: {'met' if each.is_met else 'MISSED'}, {measured}"
    if good := judgement.goodput:
        yield f"goodput {rate(good.requests_per_second)} requests/s: {good.share:.1%} succeeded within the limits"
