"""Whether a difference is larger than chance, and large enough to matter."""

import math
import random
from collections.abc import Sequence

from otel_llm_inference.report.model.distribution import Distribution, percentile

WORSE, BETTER, SAME, UNCLEAR = "worse", "better", "same", "unclear"
MIN_CHANGE, MIN_SECONDS = 0.1, 0.001
BLOCKS, DRAWS, MAX_SAMPLES = 12, 300, 4000
CERTAINTY = 99
STANDARD_ERRORS = 3
MIN_BEYOND = 4  # samples above a percentile, for it to mean anything
FEWEST, APART = 3, 1.5  # with fewer, two runs must lie this many times apart altogether


def of_samples(a: Sequence[float], b: Sequence[float], percent: float) -> str:
    """Requests that are near in time are alike, so whole stretches of a run are drawn again, not single requests."""
    first, second = (percentile(sorted(each), percent) for each in (a, b))
    if (verdict := _by_size(first, second)) == SAME:
        return SAME
    if min(len(a), len(b)) * (100 - percent) / 100 < MIN_BEYOND:
        is_apart = min(a) > APART * max(b) or min(b) > APART * max(a)
        return verdict if is_apart and min(len(a), len(b)) >= FEWEST else UNCLEAR
    draw = random.Random(0)
    changes = sorted(_redrawn(b, percent, draw) - _redrawn(a, percent, draw) for _ in range(DRAWS))
    return verdict if percentile(changes, 100 - CERTAINTY) * percentile(changes, CERTAINTY) > 0 else UNCLEAR


def _redrawn(samples: Sequence[float], percent: float, draw: random.Random) -> float:
    length, stride = max(1, len(samples) // BLOCKS), len(samples) // MAX_SAMPLES + 1
    starts = [draw.randint(0, len(samples) - length) for _ in range(len(samples) // length)]
    return percentile(sorted(each for start in starts for each in samples[start : start + length : stride]), percent)


def of_histograms(a: Distribution | None, b: Distribution | None, percent: float, independent: int) -> str:
    """The percentiles that chance could have put in this one's place must not overlap."""
    if a is None or b is None:
        return UNCLEAR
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


def of_rates(a: float | None, b: float | None, requests: int) -> str:
    """Random arrivals alone make a rate differ by about one part in the root of their number."""
    if not a or b is None:
        return UNCLEAR
    if abs(change := b / a - 1) < MIN_CHANGE:
        return SAME
    is_chance = b > 0 and abs(math.log(b / a)) < 2.3 * math.sqrt(2 / max(1, requests))
    return UNCLEAR if is_chance else BETTER if change > 0 else WORSE


def _by_size(a: float, b: float) -> str:
    return SAME if abs(b - a) < max(MIN_CHANGE * min(a, b), MIN_SECONDS) else WORSE if b > a else BETTER
