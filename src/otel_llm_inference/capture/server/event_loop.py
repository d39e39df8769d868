"""The lag of a server's event loop: how late a timer of ours fires."""

import asyncio
import math
import time
from contextvars import Context

from otel_llm_inference import launch
from otel_llm_inference.journal.events import LOOP_TICK_NS as TICK_NS
from otel_llm_inference.journal.events import LoopLagged
from otel_llm_inference.patching.hot import ById

TICKS_IN_RECORD = 20
_counts_from: float = 0


class LagTimer:
    """A repeating timer on an event loop, which records how late it fires."""

    def __init__(self, engine: str | None) -> None:
        self.engine = engine
        self._lags: list[int] = []
        self._last_pause = (0, 0)  # its end and its length
        self._set(time.monotonic_ns())

    def pause_before(self, now: int) -> int:
        """A request that is read now may have lain unread for this long. The timer may be yet to fire."""
        end, length = self._last_pause
        overdue = now - self._due
        return overdue if overdue > TICK_NS else length if now - end < TICK_NS else 0

    def _set(self, now: int) -> None:
        self._due = now + TICK_NS
        asyncio.get_running_loop().call_later(TICK_NS / 1e9, self._fire, context=Context())

    def _fire(self) -> None:
        if not launch.is_on():
            _timers.clear()
            return
        now = time.monotonic_ns()
        if now < _counts_from:
            self._set(now)
            return
        self._lags.append(lag := max(0, now - max(self._due, int(_counts_from))))
        if lag > TICK_NS:
            self._last_pause = now, lag
        if lag > TICK_NS or len(self._lags) == TICKS_IN_RECORD:
            launch.record(LoopLagged(self.engine, self._lags))
            self._lags = []
        self._set(now)


_timers: ById[LagTimer] = ById()  # by loop


def wait_for_client() -> None:
    """For a server that sends itself requests as it starts. Lag counts only once `client_arrived` has been called."""
    global _counts_from
    _counts_from = math.inf


def client_arrived(receipt: int) -> None:
    global _counts_from
    _counts_from = min(_counts_from, receipt)


def watch(engine: str | None) -> LagTimer:
    loop = asyncio.get_running_loop()
    if (timer := _timers.get(id(loop))) is None:
        timer = _timers.attach(loop, LagTimer(engine))
    timer.engine = engine or timer.engine
    return timer
