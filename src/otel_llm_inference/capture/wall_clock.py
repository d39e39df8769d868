"""The wall clock, which NTP, an operator or a resumed VM can step at any time.

Everything is measured on the monotonic clock. Exported times follow the wall clock and say by how much it has
stepped, so that a reader can take that out again. Under `run` they keep to the clock that the run began with.
"""

import os
import time
from typing import NamedTuple

from otel_llm_inference.launch import under_run

RUN_EPOCH_VARIABLE = "_OTEL_LLM_INFERENCE_RUN_EPOCH"
_MILLISECOND = 1_000_000
_MIN_STEP_NS = 100 * _MILLISECOND  # smaller moves are ignored, so that children stay inside their parents
_ATTEMPTS = 5


class Reading(NamedTuple):
    """One reading of the wall clock, relative to the monotonic clock."""

    epoch: int  # add it to a monotonic time for the wall clock
    step: int  # how much of that is steps since the first reading, in whole milliseconds so that it survives as a float


def read_epoch() -> int:
    """A thread can be descheduled between the two clocks, which would look like a step, so it tries again."""
    for _ in range(_ATTEMPTS):
        before, wall, after = time.monotonic_ns(), time.time_ns(), time.monotonic_ns()
        if after - before < _MILLISECOND:
            break
    return wall - after


class WallClock:
    """The wall clock, with the steps that it has taken since the first reading."""

    def __init__(self) -> None:
        text, folder = os.environ.get(RUN_EPOCH_VARIABLE, ""), under_run.folder()
        # The variable can travel to another host, whose monotonic clock is not the run's. The folder cannot.
        self._is_fixed = text.removeprefix("-").isdecimal() and folder is not None and folder.exists()
        self._first = int(text) if self._is_fixed else read_epoch()
        self._step = 0

    def read(self) -> Reading:
        step = self._step
        if not self._is_fixed and abs((moved := read_epoch() - self._first) - step) > _MIN_STEP_NS:
            step = self._step = round(moved / _MILLISECOND) * _MILLISECOND
        return Reading(self._first + step, step)

    def steady(self, monotonic: int | None = None) -> int:
        """That moment, or the present, as the wall clock would show it if it had never stepped."""
        return self._first + (time.monotonic_ns() if monotonic is None else monotonic)


class Stamps:
    """Gives the age of wall-clock stamps that others took, perhaps just before a step."""

    def __init__(self) -> None:
        self._epoch = self._epoch_before = read_epoch()
        self._noticed = 0  # the last step

    def age(self, stamp: float) -> float:
        now = time.monotonic_ns()
        seems_moved = abs(time.time_ns() - now - self._epoch) > _MIN_STEP_NS
        if seems_moved and abs((epoch := read_epoch()) - self._epoch) > _MIN_STEP_NS:
            self._epoch_before, self._epoch, self._noticed = self._epoch, epoch, now
        taken, if_earlier = stamp - self._epoch, stamp - self._epoch_before
        # Of two readings that are both possible, the later is right: a step is long, and a stamp is fresh.
        if if_earlier <= self._noticed and not if_earlier < taken <= now:
            taken = if_earlier
        return now - taken
