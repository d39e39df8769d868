"""What a step should take, learnt from the steps before it.

Steps of nearly the same work are pooled, so that a million decode steps do not outvote ten long prefills. The curve is
fitted to the pools. Where a pool is full enough, its own steps correct the curve, which is smoother than any device.
"""

from collections import Counter, deque
from collections.abc import Hashable
from math import ceil, log2
from statistics import fmean

from msgspec import Struct

from otel_llm_inference.state.cost.curve import Curve, Terms, terms_of
from otel_llm_inference.state.cost.fit import Fit, Point
from otel_llm_inference.state.steps.workload import Workload

KEPT_STEPS, KNOWN_STEPS, MAX_POOLS = 15, 5, 512
# A full pool takes a step only so often, or a slowdown that creeps in would be learnt as it comes.
RENEWAL_NS = 30_000_000_000
REFIT_NS_A_POOL = 10_000_000  # of step time between two fits, which keeps fitting under 1% of a core
RECENT_STEPS = 31
MIN_LEVEL, MAX_LEVEL = 0.9, 1.25
SURPRISE, KNOWN_DOUBT, CLOSE = 0.05, 0.1, 1.25


class Expected(Struct, gc=False):
    """What a step should take, in nanoseconds."""

    usual: int
    upper: int  # what it may usually take, given how far its work is from any that was seen
    is_known: bool  # steps of such work have been seen, so `usual` is no extrapolation

    @property
    def is_close(self) -> bool:
        """Whether its work is near enough to what was seen for `usual` to be relied on."""
        return self.upper < CLOSE * self.usual

    @property
    def longest(self) -> int:
        """The most that is still no surprise."""
        return self.upper + self.upper // 3


class _Pool:
    """Some steps of nearly the same work."""

    __slots__ = ("_point", "correction", "renewed", "steps")

    def __init__(self) -> None:
        self.steps: deque[tuple[int, int, Terms]] = deque(maxlen=KEPT_STEPS)  # each one's time, tokens and terms
        self.renewed = 0
        self.correction: float | None = None  # its time over the curve's
        self._point: Point | None = None

    def add(self, work: Workload, nanoseconds: int, now: int) -> None:
        self.steps.append((nanoseconds, work.padded_tokens, terms_of(work)))
        self.renewed, self.correction, self._point = now, None, None

    @property
    def point(self) -> Point:
        """The mean of the steps round the median, which no outlier moves."""
        if self._point is None:
            count, by_time = len(self.steps), sorted(self.steps, key=lambda each: each[0])
            median = by_time[count // 2][0]
            middle = [it for it in by_time[count // 4 : count - count // 4] if 0.8 * median <= it[0] <= 1.25 * median]
            totals: Counter[str] = Counter()
            for _, _, terms in middle:
                totals.update(terms)
            time, tokens = fmean(it[0] for it in middle), fmean(it[1] for it in middle)
            self._point = Point(tokens, {name: total / len(middle) for name, total in totals.items()}, time, count)
        return self._point


class CostModel:
    """The step times that one engine has shown, and the curve through them."""

    def __init__(self) -> None:
        self.noise = 0.0  # the usual share by which a step of known work differs from what was expected
        self.steps = 0
        self._pools: dict[Hashable, _Pool] = {}
        self._fit: Fit | None = None
        self._learnt = self._fitted_at = 0  # step time, which serves as the clock
        self._largest_decode = 0
        self._news = 0.0  # since the last fit, where 1 calls for another
        self._recent: list[float] = []  # how steps of known work compared with their pools
        self._level = 1.0  # the median of those, which follows a host whose pace wanders

    @property
    def curve(self) -> Curve | None:
        return self._fit.curve if self._fit else None

    def final_curve(self) -> Curve | None:
        """The curve through all that has been learnt. It leaves what is expected as it was."""
        return Fit([pool.point for pool in self._pools.values()]).curve if self._pools else None

    def expect(self, work: Workload) -> Expected | None:
        """None for a kind of step that has not been seen."""
        if (fit := self._fit) is None:
            return None
        tokens, terms, pool = work.padded_tokens, terms_of(work), self._pools.get(_pool_of(work))
        fitted = fit.curve.time(tokens, terms) * self._level
        if pool is not None and len(pool.steps) >= KNOWN_STEPS:
            if pool.correction is None:
                point = pool.point
                pool.correction = point.time / (fit.curve.time(point.tokens, point.terms) or 1)
            usual = _to_microsecond(fitted * pool.correction)
            return Expected(usual, usual, True)
        if not fit.knows_the_kind(terms):
            return None
        doubt = fit.doubt(tokens, terms) * self._level
        # A decode batch larger than any before may be the first that fits no graph.
        is_known = (bool(work.prefill_tokens) or tokens <= self._largest_decode) and doubt < KNOWN_DOUBT * fitted
        return Expected(_to_microsecond(fitted), _to_microsecond(fitted + doubt), is_known)

    def learn(self, work: Workload, nanoseconds: int, expected: Expected | None) -> None:
        if nanoseconds <= 0:
            return
        self._learnt, self.steps = self._learnt + nanoseconds, self.steps + 1
        if (pool := self._pools.get(key := _pool_of(work))) is None:
            pool = self._pools[key] = _Pool()
            if len(self._pools) > MAX_POOLS:
                self._evict()
        if expected is not None and expected.is_known:
            self._compare(nanoseconds * self._level / (expected.usual or 1))
        # An engine that has become faster is learnt anew at once.
        if len(pool.steps) < KEPT_STEPS or self._learnt - pool.renewed > RENEWAL_NS or self._level == MIN_LEVEL:
            is_foreseen = expected and expected.is_close and abs(nanoseconds / expected.usual - 1) < SURPRISE
            is_news = expected is None or (len(pool.steps) <= KNOWN_STEPS and not is_foreseen)
            self._news += 1 if is_news else 1 / len(self._pools)
            pool.add(work, nanoseconds, self._learnt)
            if not work.prefill_tokens and len(pool.steps) >= KNOWN_STEPS:
                self._largest_decode = max(self._largest_decode, work.padded_tokens)
        if self._news >= 1 and self._learnt - self._fitted_at >= (len(self._pools) - 4) * REFIT_NS_A_POOL:
            self._refit()

    def _compare(self, ratio: float) -> None:
        self._recent.append(ratio)
        if len(self._recent) == RECENT_STEPS:
            ratios, self._recent = sorted(self._recent), []
            median = ratios[RECENT_STEPS // 2]
            spread = (ratios[RECENT_STEPS * 5 // 6] - ratios[RECENT_STEPS // 6]) / 2 / median
            # A quiet device has no reason to wander, so there even a small rise is not followed.
            level = max(MIN_LEVEL, min(median, MAX_LEVEL, 1 + 3 * self.noise))
            spread = max(spread, abs(level / self._level - 1))
            self.noise += (spread - self.noise) * (0.1 if self.noise else 1)
            self._level = level

    def _refit(self) -> None:
        self._fit = Fit([pool.point for pool in self._pools.values()])
        self._fitted_at, self._news = self._learnt, 0
        for pool in self._pools.values():
            pool.correction = None

    def _evict(self) -> None:
        """Drop the pool that has gone longest without a step. Each step in a pool keeps it a little longer."""
        used = (key for key, pool in self._pools.items() if pool.steps)
        del self._pools[min(used, key=lambda key: self._pools[key].renewed + len(self._pools[key].steps) * RENEWAL_NS)]


def _pool_of(work: Workload) -> Hashable:
    """A decode step's pool is narrow, so that even a curve that knows nothing of context is right within it."""
    size = ceil(4 * log2(work.padded_tokens))
    extras = tuple([(name, ceil(2 * log2(amount))) for name, amount in work.extras]) if work.extras else ()
    if not work.prefill_tokens:
        return size, int(6 * log2(work.context + 8192)), work.graph, extras
    return size, int(2 * log2(work.context + 8192)), int(2 * log2(work.pairs + (1 << 19))), work.is_eager, extras


def _to_microsecond(nanoseconds: float) -> int:
    return round(nanoseconds / 1000) * 1000
