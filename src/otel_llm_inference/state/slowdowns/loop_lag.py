"""Finds where a server's event loop lost time: in one long pause, or in many short ones."""

from collections.abc import Sequence
from typing import NamedTuple

from otel_llm_inference.journal.events import LOOP_TICK_NS

PAUSE_NS = 150_000_000  # of lag. Up to a tick of the timer comes on top of that
RUN_TICKS, RUN_LAG_NS = 20, 30_000_000  # the median of so many


class Lost(NamedTuple):
    start: int
    nanoseconds: int


class LoopLag:
    def __init__(self) -> None:
        self._lags: list[int] = []

    def add(self, lags: Sequence[int], time: int) -> Lost | None:
        """A long lag is recorded at once, so it is the last."""
        if lags[-1] >= PAUSE_NS:
            self._lags.clear()
            return Lost(time - lags[-1], lags[-1])
        self._lags += lags
        if len(run := self._lags) < RUN_TICKS:
            return None
        self._lags = []
        if sum(each >= RUN_LAG_NS for each in run) < len(run) / 2:
            return None
        return Lost(time - sum(run) - len(run) * LOOP_TICK_NS, sum(run))
