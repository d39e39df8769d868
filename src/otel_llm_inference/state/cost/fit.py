"""Fits a curve to steps, robustly, and says how sure it is of any other step."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import ceil, log2, sqrt
from typing import NamedTuple

from otel_llm_inference.state.cost.curve import KINDS, NEGLIGIBLE, Curve, Terms, most_growth
from otel_llm_inference.state.cost.least_squares import cholesky, dot, forward, solve_non_negative

WITNESSES = 3  # steps that must agree on something new, since one can be mistimed
MISFIT, LONE_STEP = 0.03, 0.12  # the errors that are allowed for: of the curve's shape, and of a step with no like
OUTLIER = 0.15  # a point that is off by more than this share counts less and less
ROUNDS = 3


class Point(NamedTuple):
    """The mean of some steps of nearly the same work."""

    tokens: float
    terms: Terms
    time: float
    steps: int


class Fit:
    """A curve that minimises relative errors, with what is known of its coefficients."""

    def __init__(self, points: Sequence[Point]) -> None:
        self._knots = _knots(points)
        self._ramps = list(pairwise(self._knots))
        self._names = sorted({name for point in points for name, amount in point.terms.items() if amount})
        self._witnesses = {name: sum(it.steps for it in points if it.terms.get(name)) for name in self._names}
        decodes = [it for it in points if not it.terms.get("has_prefill")]
        self._decode_witnesses, self._fewest_witnessed = sum(it.steps for it in decodes), _fewest_witnessed(decodes)
        rows = [self._row(point.tokens, point.terms) for point in points]
        priors = self._priors(points)
        trust, errors = [1.0] * len(points), [0.0]
        for _ in range(ROUNDS):
            gram, moments = _normal_equations(points, rows, trust, priors)
            found = solve_non_negative(gram, moments)
            errors = [_error(point.time, dot(row, found)) for point, row in zip(points, rows, strict=True)]
            if max(errors) < OUTLIER:
                break
            trust = [1 / (1 + (each / OUTLIER) ** 2) for each in errors]
        self._lower, count = cholesky(gram), len(self._knots)
        prices = dict(zip(self._names, found[count:], strict=True))
        most = {name: max(point.terms.get(name, 0) for point in points) for name in self._names}
        self.curve = Curve(self._knots, [*accumulate(found[:count])], prices, most, statistics.median(errors))

    def knows_the_kind(self, terms: Terms) -> bool:
        """Whether enough steps have had each kind of work that can make a step many times as long."""
        if not terms.get("has_prefill") and self._decode_witnesses < WITNESSES:
            return False
        kinds = (name for name, amount in terms.items() if amount and (name in KINDS or name not in NEGLIGIBLE))
        return all(self._witnesses.get(name, 0) >= WITNESSES for name in kinds)

    def doubt(self, tokens: float, terms: Terms) -> float:
        """By how many nanoseconds the curve may well be too low there. It grows with the distance from all points."""
        curve, spread = self.curve, forward(self._lower, self._row(tokens, terms))
        usual = curve.time(tokens, terms)
        unseen = sum(usual * amount / NEGLIGIBLE.get(it, 1) for it, amount in terms.items() if it not in curve.prices)
        between_knots = curve.most_time_of_tokens(max(tokens, self._fewest_witnessed)) - curve.time_of_tokens(tokens)
        return 2 * sqrt(dot(spread, spread)) + max(unseen, between_knots, 2 * curve.error * usual)

    def _row(self, tokens: float, terms: Terms) -> list[float]:
        ramps = [
            1 if tokens >= high else 0 if tokens <= low else (tokens - low) / (high - low) for low, high in self._ramps
        ]
        return [1, *ramps, *[terms.get(name, 0) for name in self._names]]

    def _priors(self, points: Sequence[Point]) -> list[float]:
        """How large each coefficient can be: no kind of work costs more than any step that had it."""
        ramps = [
            min(it.time for it in points if it.tokens >= high) * min(1, most_growth(low, high) - 1)
            for low, high in self._ramps
        ]
        prices = [
            min(it.time / (it.terms[name] + NEGLIGIBLE.get(name, 0)) for it in points if it.terms.get(name))
            for name in self._names
        ]
        return [1e4 * max(it.time for it in points), *ramps, *prices]


def _knots(points: Sequence[Point]) -> list[float]:
    """Both ends of what was seen in each octave, since a device's time jumps just after a power of two."""
    octaves: defaultdict[int, list[float]] = defaultdict(list)
    for point in points:
        octaves[ceil(log2(point.tokens))].append(point.tokens)
    knots = {max(each) for each in octaves.values()} | {min(point.tokens for point in points)}
    return sorted(knots | {min(each) for octave, each in octaves.items() if len(each) >= WITNESSES and octave > 5})


def _fewest_witnessed(points: Sequence[Point]) -> float:
    """The smallest size that enough steps vouch for. Below it, one mistimed step can pull the curve down."""
    by_tokens = sorted(points, key=lambda point: point.tokens)
    totals = zip(by_tokens, accumulate(point.steps for point in by_tokens), strict=True)
    return next((point.tokens for point, steps in totals if steps >= WITNESSES), 0)


def _normal_equations(
    points: Sequence[Point], rows: Sequence[Sequence[float]], trust: Sequence[float], priors: Sequence[float]
) -> tuple[list[list[float]], list[float]]:
    weights = [
        sqrt(share / (MISFIT**2 + LONE_STEP**2 / point.steps**2)) for point, share in zip(points, trust, strict=True)
    ]
    scales = [weight / point.time for weight, point in zip(weights, points, strict=True)]
    columns = [[a * b for a, b in zip(column, scales, strict=True)] for column in zip(*rows, strict=True)]
    gram = [[dot(column, other) for other in columns[: at + 1]] for at, column in enumerate(columns)]
    for at, row in enumerate(gram):
        row[at] += priors[at] ** -2
        row += [below[at] for below in gram[at + 1 :]]
    return gram, [dot(column, weights) for column in columns]


def _error(time: float, fitted: float) -> float:
    return max(time, fitted) / (min(time, fitted) or 1) - 1
