"""A chart of one latency against load, laid out for an SVG image."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from otel_llm_inference.report.analysis.tuning.load_curve import Point
from otel_llm_inference.report.analysis.tuning.outcome import Outcome
from otel_llm_inference.report.wording import precise

WIDTH, HEIGHT = 540, 250
LEFT, RIGHT, TOP, BOTTOM = 58, 520, 10, 210  # the edges of the plotted area
_MAX_TICKS = 7
_PADDING = 1.15  # the factor by which the scale reaches past the lowest and the highest value


class Mark(NamedTuple):
    """A place in the image, with the words that go with it."""

    x: float
    y: float
    text: str


class Line(NamedTuple):
    """The predictions for one set of settings."""

    dots: list[Mark]
    segments: list[tuple[Mark, Mark, bool]]  # with whether the engine is overloaded at the far end


class Chart(NamedTuple):
    """The latency is on a log scale, since it grows a hundredfold once requests queue."""

    title: str
    lines: list[Line]
    recorded: Mark | None
    objective: Mark | None
    load_ticks: list[Mark]
    latency_ticks: list[Mark]


def build(
    title: str,
    curves: Sequence[tuple[str, list[Point]]],
    read: Callable[[Outcome], float],
    recorded: float,
    objective: float | None,
) -> Chart:
    """`read` gives the latency of one replay. `recorded` is 0 if the recording does not have that latency."""
    values = [read(point.outcome) for _, points in curves for point in points]
    known = [each for each in (*values, recorded, objective) if each]
    low, high = min(known) / _PADDING, max(known) * _PADDING
    top = 2 ** math.ceil(math.log2(max(2, *(point.load for _, points in curves for point in points))))

    def mark(load: float, seconds: float, text: str) -> Mark:
        height = math.log(max(low, seconds) / low) / math.log(high / low)
        return Mark(round(LEFT + (RIGHT - LEFT) * load / top, 1), round(BOTTOM - (BOTTOM - TOP) * height, 1), text)

    def dot(name: str, point: Point) -> Mark:
        seconds, growing = read(point.outcome), ", and the queue keeps growing" * point.is_overloaded
        return mark(point.load, seconds, f"{name}: {precise(seconds)} at {point.load:.2f} times the load{growing}")

    def line(name: str, points: list[Point]) -> Line:
        dots = [dot(name, each) for each in points]
        return Line(dots, [(*ends, far.is_overloaded) for ends, far in zip(pairwise(dots), points[1:], strict=True)])

    return Chart(
        title,
        [line(name, points) for name, points in curves],
        mark(1, recorded, f"Recorded: {precise(recorded)}") if recorded else None,
        mark(top, objective, f"objective {precise(objective)}") if objective else None,
        [mark(top * quarter / 4, low, f"{top * quarter / 4:g}") for quarter in range(5)],
        [mark(0, each, precise(each)) for each in _round_values(low, high)],
    )


def _round_values(low: float, high: float) -> list[float]:
    """The finest set of round values between the two that still leaves room for their labels."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    for digits in (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), (1, 2, 5), (1, 3), (1,):
        found = [it for power in powers for digit in digits if low <= (it := digit * 10.0**power) <= high]
        if len(found) <= _MAX_TICKS:
            break
    return found
