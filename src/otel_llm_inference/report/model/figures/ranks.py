"""Each data-parallel rank's share of the work. Every other figure adds an engine's ranks up."""

from collections import Counter, defaultdict
from typing import NamedTuple

from otel_llm_inference.report.model.telemetry import EngineKey, Point
from otel_llm_inference.report.model.totals import Totals
from otel_llm_inference.schema import attr, imbalance, metric


class Rank(NamedTuple):
    """One scheduler's totals. An engine without data parallelism is its own rank 0."""

    engine: EngineKey
    rank: int
    requests: int
    output_tokens: int
    mean_batch_size: float | None
    step_seconds: float
    queued_seconds: float  # at its limits or preempted, summed over its requests
    avoidable_seconds: float  # of those, while a peer in its launch had room


def of(totals: Totals) -> list[Rank]:
    sums: defaultdict[tuple[EngineKey, int], Counter[str]] = defaultdict(Counter)

    def add(point: Point, **amounts: float) -> None:
        if point.engine.number is not None:
            sums[point.engine, point.attributes.integer(attr.DATA_PARALLEL_RANK) or 0].update(amounts)

    for point in totals.series(metric.CRASHES):  # it starts at 0, so a rank that never had a request has it too
        add(point)
    for point in totals.series(metric.REQUEST_DURATION) + totals.series(metric.PREFILL_HALF_DURATION):
        add(point, requests=point.count)
    for point in totals.series(metric.TOKENS):
        add(point, tokens=point.value * (point.attributes.text(attr.TOKEN_TYPE) == "output"))
    for point in totals.series(metric.STEP_REQUESTS):
        add(point, rows=point.value, steps=point.count)
    for point in totals.series(metric.STEP_DURATION):
        add(point, busy=point.value)
    for point in totals.series(metric.REQUEST_TIME):
        add(point, queued=point.value * (point.attributes.text(attr.PART) in imbalance.AVOIDABLE))
    for point in totals.series(metric.WASTE_TIME):
        add(point, avoidable=point.value * (point.attributes.text(attr.WASTE_KIND) == "imbalance"))
    launches = {launch: at for at, launch in enumerate(dict.fromkeys(key.launch for key, _ in sums))}
    found = []
    for (engine, rank), it in sums.items():
        batch = it["rows"] / it["steps"] if it["steps"] else None
        times = float(it["busy"]), float(it["queued"]), float(it["avoidable"])
        found.append(Rank(engine, rank, it["requests"], round(it["tokens"]), batch, *times))
    return sorted(found, key=lambda each: (launches[each.engine.launch], each.engine.number, each.rank))


def names(ranks: list[Rank]) -> dict[tuple[EngineKey, int], str]:
    """Each is named by as much as tells it from the others. Launches are numbered from 1."""
    launches = [*dict.fromkeys(each.engine.launch for each in ranks)]
    has_ranks, has_engines = any(each.rank for each in ranks), any(each.engine.number for each in ranks)
    return {
        (engine, rank): " of ".join(
            [f"rank {rank}"] * has_ranks
            + [f"engine {engine.number}"] * has_engines
            + [f"launch {launches.index(engine.launch) + 1}"] * (len(launches) > 1)
        )
        or "the engine"
        for engine, rank, *_ in ranks
    }
