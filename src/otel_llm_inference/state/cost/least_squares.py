"""Least squares with no negative coefficient, for a few dozen unknowns.

SciPy has this, but it would more than double the reporter's memory and start a pool of threads beside the engine.
"""

from collections.abc import Sequence
from math import sqrt
from operator import mul

Matrix = Sequence[Sequence[float]]
MAX_EXCHANGES = 200


def dot(a: Sequence[float], b: Sequence[float]) -> float:
    total: float = sum(map(mul, a, b))
    return total


def cholesky(matrix: Matrix) -> list[list[float]]:
    """The lower triangle whose product with its transpose is this positive definite matrix."""
    lower: list[list[float]] = []
    for at, row in enumerate(matrix):
        left = forward(lower, row)
        lower.append([*left, sqrt(max(row[at] - dot(left, left), row[at] * 1e-12))])
    return lower


def forward(lower: Matrix, vector: Sequence[float]) -> list[float]:
    """The solution of a lower triangular system."""
    found: list[float] = []
    for row, value in zip(lower, vector, strict=False):
        found.append((value - dot(row, found)) / row[-1])
    return found


def solve_non_negative(gram: Matrix, moments: Sequence[float]) -> list[float]:
    """The coefficients for these normal equations, by block principal pivoting."""
    free, size = set(range(len(moments))), len(moments)
    fewest_wrong, patience = size + 1, 3
    for _ in range(MAX_EXCHANGES):
        found = _solve_for(sorted(free), gram, moments)
        wrong = {at for at in range(size) if (found[at] < 0 if at in free else dot(gram[at], found) < moments[at])}
        if not wrong:
            break
        fewest_wrong, patience = (len(wrong), 3) if len(wrong) < fewest_wrong else (fewest_wrong, patience - 1)
        # Exchanging all at once can cycle, and exchanging only the last cannot.
        free ^= wrong if patience >= 0 else {max(wrong)}
    return [max(0, each) for each in found]


def _solve_for(free: Sequence[int], gram: Matrix, moments: Sequence[float]) -> list[float]:
    """The solution in which all other coefficients are zero."""
    lower = cholesky([[gram[row][column] for column in free] for row in free])
    rest, found = forward(lower, [moments[at] for at in free]), [0.0] * len(moments)
    for row in reversed(range(len(free))):
        found[free[row]] = value = rest[row] / lower[row][row]
        rest = [each - value * factor for each, factor in zip(rest[:row], lower[row], strict=False)]
    return found
