"""Two runs side by side, with each difference told from noise."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from otel_llm_inference.report.analysis import findings, noise, objectives
from otel_llm_inference.report.analysis.findings import lost_data
from otel_llm_inference.report.analysis.noise import BETTER, SAME, UNCLEAR, WORSE
from otel_llm_inference.report.analysis.objectives import Judgement, Objective
from otel_llm_inference.report.model.distribution import Distribution
from otel_llm_inference.report.model.figures import latency
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.wording import duration
from otel_llm_inference.schema.parts import PARTS

MIN_HIT_POINTS = 0.05
MIN_STARTUP_SHARE, MIN_STARTUP_SECONDS = 0.25, 5
MIN_STEPS = 3  # of one workload, in each run
MIN_REQUESTS = 20  # with fewer, another choice of prompts alone often moves a percentile by half
_RATES: dict[str, tuple[str, Callable[[Request], int]]] = {
    "requests_per_second": ("Requests/s", lambda _: 1),
    "output_tokens_per_second": ("Output tokens/s", lambda request: request.output_tokens or 0),
}


class Row(NamedTuple):
    """One figure of both runs, and whether it changed by more than noise."""

    name: str
    label: str
    unit: str  # s, share, rate or count
    a: float | None
    b: float | None
    verdict: str
    gates: bool = True  # being worse is a regression


class Comparison(NamedTuple):
    """All that differs from run A to run B."""

    rows: list[Row]
    parts: dict[str, tuple[float, float]]  # seconds of the mean request, the largest change first
    settings: dict[str, tuple[str | None, str | None]]  # those that differ
    cautions: list[str]
    is_incomplete: tuple[bool, bool]
    judgements: tuple[Judgement, Judgement]

    @property
    def regressions(self) -> list[Row]:
        return [each for each in self.rows if each.verdict == WORSE and each.gates]

    @property
    def missed(self) -> list[Objective]:
        """The objectives that B is not shown to meet."""
        return [each.objective for each in self.judgements[1].results if not each.is_met]


def compare(a: Recorded, b: Recorded, wanted: Sequence[Objective] = ()) -> Comparison:
    rows = [*_latencies(a, b), *_throughput(a, b), *_step_times(a, b), *_others(a, b)]
    rows = [each for each in rows if each.a is not None or each.b is not None]
    cautions = list(_cautions(a, b, any(each.verdict == WORSE and each.unit == "s" and each.gates for each in rows)))
    judgements = objectives.judge(a, wanted), objectives.judge(b, wanted)
    return Comparison(rows, _parts(a, b), _settings(a, b), cautions, (_is_incomplete(a), _is_incomplete(b)), judgements)


def _is_incomplete(recorded: Recorded) -> bool:
    return lost_data.lost_data(recorded) is not None


def _has_same_prompts(a: Recorded, b: Recorded) -> bool | None:
    """By their lengths. None if a recording lacks some of those."""
    first, second = (Counter(each.input_tokens for each in it.requests) for it in (a, b))
    return first == second if a.census.is_all_traced and b.census.is_all_traced and None not in first + second else None


def _latencies(a: Recorded, b: Recorded) -> Iterator[Row]:
    fewest = min(a.request_count, b.request_count)
    trusts_size = fewest >= MIN_REQUESTS or bool(_has_same_prompts(a, b))
    for kind in latency.KINDS.values():
        found = [each.latency.distribution(kind) for each in (a, b)]
        for percent in latency.PERCENTILES:
            first, second = (each and each.percentile(percent) for each in found)
            verdict = _verdict(found[0], found[1], percent, fewest, trusts_size) if found[0] and found[1] else UNCLEAR
            yield Row(f"{kind.name}.p{percent}", f"{kind.label} p{percent}", "s", first, second, verdict)
        # A change can hide inside a wide bucket, but not from the mean, which is exact.
        if found[0] and found[1] and "histogram" in (found[0].source, found[1].source):
            verdict = noise.of_means(found[0], found[1], fewest)
            yield Row(f"{kind.name}.mean", f"{kind.label} mean", "s", found[0].mean, found[1].mean, verdict)


def _verdict(a: Distribution, b: Distribution, percent: float, requests: int, trusts_size: bool) -> str:
    if trusts_size and (verdict := noise.of_large_change(a, b, percent)):
        return verdict
    if a.exact_samples and b.exact_samples:
        return noise.of_samples(a.exact_samples, b.exact_samples, percent)
    # A step's gap counts once for each request in it, so only requests are independent.
    return noise.of_histograms(a, b, percent, requests)


def _throughput(a: Recorded, b: Recorded) -> Iterator[Row]:
    fewest = min(a.request_count, b.request_count)
    has_same_prompts = bool(_has_same_prompts(a, b))
    for name, (label, work) in _RATES.items():
        first, second = (getattr(each.traffic.throughput, name, None) for each in (a, b))
        error = noise.error_of_rates(_progress(a, work), _progress(b, work))
        yield Row(name, label, "rate", first, second, noise.of_rates(first, second, fewest, error, has_same_prompts))


def _progress(recorded: Recorded, work: Callable[[Request], int]) -> noise.Progress:
    """It is empty unless every request was traced."""
    done = [each for each in recorded.requests if not each.outcome] if recorded.census.is_all_traced else []
    if not (done and (throughput := recorded.traffic.throughput)):
        return []
    last = max(each.end for each in done)
    return sorted((throughput.seconds - (last - each.end) / 1e9, work(each)) for each in done)


def _step_times(a: Recorded, b: Recorded) -> Iterator[Row]:
    """Only workloads that both runs had, so that a larger batch does not pass for a slower engine."""
    for kind in "decode", "prefill":
        ours, theirs = _by_workload(a, kind), _by_workload(b, kind)
        shared = [key for key in ours if min(len(ours[key]), len(theirs.get(key, ()))) >= MIN_STEPS]
        if usual := {key: statistics.median(ours[key]) or 1e-9 for key in shared}:
            typical = statistics.median(each for key in shared for each in ours[key])
            first, second = (
                [each / usual[key] * typical for key in shared for each in run[key]] for run in (ours, theirs)
            )
            medians = statistics.median(first), statistics.median(second)
            yield Row(
                f"{kind}_step",
                f"{kind.capitalize()} step of equal size",
                "s",
                *medians,
                noise.of_samples(first, second, 50),
            )


def _by_workload(recorded: Recorded, kind: str) -> dict[int, list[float]]:
    found = defaultdict(list)
    for step in recorded.steps:
        if step.kind == kind and step.is_typical:
            found[round(math.log(step.tokens or step.batch_size or 1, 1.15))].append(step.seconds)
    return found


def _others(a: Recorded, b: Recorded) -> Iterator[Row]:
    first, second = a.traffic.hit_rate, b.traffic.hit_rate
    least = max(MIN_HIT_POINTS, 1 / math.sqrt(min(a.request_count, b.request_count) or 1))
    yield Row("hit_rate", "Prefix-cache hit rate", "share", first, second, _by_margin(second, first, least))
    first, second = (it.census.errors.total() / it.request_count if it.request_count else None for it in (a, b))
    least = max(0.01, 3 * math.sqrt((first or 0) / (a.request_count or 1)))
    yield Row("failed_requests", "Failed requests", "share", first, second, _by_margin(first, second, least))
    first, second = (
        it.census.abandoned / it.request_count if it.request_count and not it.census.unknown else None for it in (a, b)
    )
    least = max(0.02, 3 * math.sqrt((first or 0) / (a.request_count or 1)))
    yield Row("abandoned_requests", "Abandoned requests", "share", first, second, _by_margin(first, second, least))
    first, second = (max((each.root.seconds for each in it.startups), default=None) for it in (a, b))
    least = max(MIN_STARTUP_SECONDS, MIN_STARTUP_SHARE * (first or 0))
    yield Row("startup", "Start-up", "s", first, second, _by_margin(first, second, least), gates=False)
    for stage, label in ("warmup", "Compiles in warm-up"), ("serving", "Compiles after warm-up"):
        counts = a.incidents.compiles(stage), b.incidents.compiles(stage)
        yield Row(f"compiles.{stage}", label, "count", *counts, _by_margin(*counts, 1), gates=stage == "serving")
    counts = a.incidents.preemptions, b.incidents.preemptions
    yield Row(
        "preemptions",
        "Preemptions",
        "count",
        *counts,
        _by_margin(*counts, max(1, 3 * math.sqrt(sum(counts)))),
        gates=False,
    )
    first, second = (sum(each.count for each in findings.gravest(it) if each.severity == "error") for it in (a, b))
    yield Row("incidents", "Crashes, stalls and leaks", "count", first, second, _by_margin(first, second, 1))


def _by_margin(lower_is_better: float | None, other: float | None, least: float) -> str:
    if lower_is_better is None or other is None:
        return UNCLEAR
    return WORSE if other - lower_is_better >= least else BETTER if lower_is_better - other >= least else SAME


def _parts(a: Recorded, b: Recorded) -> dict[str, tuple[float, float]]:
    if not (a.traffic.seconds_by_part and b.traffic.seconds_by_part and a.request_count and b.request_count):
        return {}
    means = {
        part: (
            a.traffic.seconds_by_part.get(part, 0) / a.request_count,
            b.traffic.seconds_by_part.get(part, 0) / b.request_count,
        )
        for part in PARTS
    }
    return dict(
        sorted((each for each in means.items() if any(each[1])), key=lambda each: -abs(each[1][1] - each[1][0]))
    )


def _settings(a: Recorded, b: Recorded) -> dict[str, tuple[str | None, str | None]]:
    def of(recorded: Recorded, has_all: bool) -> dict[str, str]:
        found: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for it in recorded.engines.values():
            known = {"engine": it.name, "version": it.version, "model": it.model, "block_size": it.block_size}
            known |= {"gpu_blocks": it.device_blocks, "cpu_blocks": it.host_blocks}
            known |= dict(each.partition("=")[::2] for each in it.settings if has_all)
            for name, value in known.items():
                found[name].update({} if value is None else {str(value): None})
        return {name: ", ".join(values) for name, values in found.items() if values}

    has_all = _has_settings(a) and _has_settings(b)
    first, second = of(a, has_all), of(b, has_all)
    return {name: (first.get(name), second.get(name)) for name in first | second if first.get(name) != second.get(name)}


def _has_settings(recorded: Recorded) -> bool:
    return any(each.settings for each in recorded.engines.values())


def _cautions(a: Recorded, b: Recorded, is_slower: bool) -> Iterator[str]:
    if is_slower and _has_same_prompts(a, b) is False:
        yield "A and B had different requests, which alone can change a queue. Send one seeded load to both."
    for kind, words in ("input", "prompt"), ("output", "output"):
        first, second = (each.traffic.tokens(kind) / (each.request_count or 1) for each in (a, b))
        if abs(first - second) > 0.2 * max(first, second):
            yield f"The loads differ: the mean {words} had {first:,.0f} tokens in A, and {second:,.0f} in B."
    for name, recorded in ("A", a), ("B", b):
        if _is_incomplete(recorded):
            yield f"{name} is incomplete; `report` says how."
        if (seconds := recorded.metered.seconds_without_cpu) > recorded.metered.seconds_in_steps / 20:
            yield f"{name} lost {duration(seconds)} for want of a CPU, which may be its host's doing."
        if _has_settings(a) != _has_settings(b) and not _has_settings(recorded):
            yield f"{name} does not have the engine's settings, so they are not compared."
