"""Whether a difference is larger than chance, and large enough to matter."""

import math
import random
from collections.abc import Sequence
from itertools import pairwise

from otel_llm_inference.report.model.distribution import Distribution, percentile

WORSE, BETTER, SAME, UNCLEAR = "worse", "better", "same", "unclear"
MIN_CHANGE, MIN_SECONDS = 0.1, 0.001
BLOCKS, DRAWS, MAX_SAMPLES = 12, 300, 4000
CERTAINTY = 99
STANDARD_ERRORS = 3
MIN_BEYOND = 4  # samples above a percentile, for it to mean anything
FEWEST, APART = 3, 1.5  # with fewer, two runs must lie this many times apart altogether
PAIRED_RISE = 1.2
MAX_STEADY_PERCENT = 95  # above it, one pause of the host can decide a percentile
EDGE_POINTS = 0.5
ARRIVAL_ERRORS = 2.3
Progress = Sequence[tuple[float, int]]  # in order, the seconds into a run at which a request ended, with its work


def of_large_change(a: Distribution, b: Distribution, percent: float) -> str | None:
    """The verdict on a change of a half or more, which needs no other proof. None for any other.

    A long queue is one event however many requests it holds, so no resampling of two runs could confirm it.
    """
    lower, higher = sorted((a, b), key=lambda each: each.percentile(percent))
    low = lower.bounds(percent).high if lower.is_rough else lower.percentile(percent)
    high = higher.bounds(percent).low if higher.is_rough else higher.percentile(percent)
    if high < max(APART * low * (1 - 1e-6), low + MIN_SECONDS):
        return None
    verdict = WORSE if higher is b else BETTER
    if percent > MAX_STEADY_PERCENT:
        return verdict if verdict == of_large_change(a, b, MAX_STEADY_PERCENT) else None
    # Where both runs have the same gap in their values, one sample can carry a percentile across it.
    reach = max(EDGE_POINTS, 200 / min(a.samples, b.samples))  # a percentile lies between two samples
    beside = max(0, percent - reach), min(100, percent + reach)
    sides = [(lower.percentile(at), higher.percentile(at)) for at in beside]
    is_gap = any(_by_size(*each) == SAME for each in sides) and all(more < APART * less for less, more in sides)
    return UNCLEAR if is_gap else verdict


def of_samples(a: Sequence[float], b: Sequence[float], percent: float) -> str:
    """Requests that are near in time are alike, so whole stretches of a run are drawn again, not single requests."""
    first, second = (percentile(sorted(each), percent) for each in (a, b))
    if (verdict := _by_size(first, second)) == SAME:
        return SAME
    if min(len(a), len(b)) * (100 - percent) / 100 < MIN_BEYOND:
        is_apart = min(a) > APART * max(b) or min(b) > APART * max(a)
        return verdict if is_apart and min(len(a), len(b)) >= FEWEST else UNCLEAR
    draw = random.Random(0)
    places = [[draw.random() for _ in range(BLOCKS)] for _ in range(DRAWS)]
    lower, higher = ([_redrawn(run, percent, each) for each in places] for run in (a, b))
    if verdict == BETTER:
        lower, higher = higher, lower
    # A repeated load has its bursts in the same places. They are no noise if both runs give the same stretches, but
    # a queue magnifies the least change of pace in every stretch, so that comparison asks for a larger rise.
    is_sure = _is_above(higher, lower, PAIRED_RISE) or _is_above(higher, [*lower[1:], lower[0]], 1)
    return verdict if is_sure else UNCLEAR


def _redrawn(samples: Sequence[float], percent: float, places: Sequence[float]) -> float:
    """The percentile of the stretches that start at these shares of the run. They wrap, so its ends count in full."""
    size = len(samples)
    offsets = range(0, max(1, size // BLOCKS), size // MAX_SAMPLES + 1)
    starts = [int(place * size) for place in places]
    return percentile(sorted([samples[(start + offset) % size] for start in starts for offset in offsets]), percent)


def _is_above(higher: Sequence[float], lower: Sequence[float], factor: float) -> bool:
    return sum(high > factor * low for high, low in zip(higher, lower, strict=True)) >= len(higher) * CERTAINTY / 100


def of_histograms(a: Distribution, b: Distribution, percent: float, independent: int) -> str:
    """The percentiles that chance could have put in this one's place must not overlap."""
    if (verdict := _by_size(a.percentile(percent), b.percentile(percent))) == SAME:
        is_hidden = _by_size(a.bounds(percent).low, b.bounds(percent).high) == WORSE
        return UNCLEAR if is_hidden and (a.is_rough or b.is_rough) else SAME
    lower, higher = (a, b) if verdict == WORSE else (b, a)
    if independent * (100 - percent) / 100 < MIN_BEYOND:
        return verdict if independent >= FEWEST and higher.percentile(5) > APART * lower.percentile(95) else UNCLEAR
    reach = 2 * math.sqrt(percent * (100 - percent) / independent)
    is_apart = lower.percentile(min(100, percent + reach)) < higher.percentile(max(0, percent - reach))
    return verdict if is_apart else UNCLEAR


def of_means(a: Distribution, b: Distribution, independent: int) -> str:
    if (verdict := _by_size(a.mean, b.mean)) == SAME:
        return SAME
    error = math.hypot(a.deviation, b.deviation) / math.sqrt(max(1, independent))
    return verdict if independent >= FEWEST and abs(b.mean - a.mean) > STANDARD_ERRORS * error else UNCLEAR


def of_rates(a: float | None, b: float | None, requests: int, error: float | None, has_same_prompts: bool) -> str:
    """Random arrivals alone make a rate differ by about one part in the root of their number.

    `error` is what the runs themselves show of chance. A repeated load leaves far less to it, and bursts far more.
    """
    if not a or b is None:
        return UNCLEAR
    if abs(change := b / a - 1) < MIN_CHANGE:
        return SAME
    reach = ARRIVAL_ERRORS * math.sqrt(2 / max(1, requests))
    if error is not None:
        # One long stall makes the stretches disagree too, and must not hide the change that it caused.
        reach = min(STANDARD_ERRORS * error, reach if has_same_prompts else max(reach, math.log(2)))
    return UNCLEAR if b > 0 and abs(math.log(b / a)) < reach else BETTER if change > 0 else WORSE


def requests_to_settle(a: float, b: float) -> int:
    """How many each run needs for this change of a rate to stand out, even among random arrivals."""
    return math.ceil(2 * (ARRIVAL_ERRORS / math.log(b / a)) ** 2)


def error_of_rates(a: Progress, b: Progress) -> float | None:
    """The standard error of the log of two rates' ratio, from how well the runs agree stretch by stretch.

    What both have in the same place, such as a burst or the last long answers, cancels.
    """
    if min(len(a), len(b)) < 2 * BLOCKS:
        return None
    spread = sum((first - second) ** 2 for first, second in zip(_leads(a), _leads(b), strict=True))
    return math.sqrt(spread * BLOCKS / (BLOCKS - 1))


def _leads(run: Progress) -> list[float]:
    """For each stretch of equally many requests, its share of the work less its share of the time."""
    edges = [len(run) * at // BLOCKS for at in range(BLOCKS + 1)]
    times = [0, *(run[edge - 1][0] for edge in edges[1:])]
    work = [sum(amount for _, amount in run[start:end]) for start, end in pairwise(edges)]
    whole, seconds = sum(work) or 1, times[-1] or 1
    return [
        amount / whole - (end - start) / seconds for amount, (start, end) in zip(work, pairwise(times), strict=True)
    ]


def _by_size(a: float, b: float) -> str:
    return SAME if abs(b - a) < max(MIN_CHANGE * min(a, b), MIN_SECONDS) else WORSE if b > a else BETTER
