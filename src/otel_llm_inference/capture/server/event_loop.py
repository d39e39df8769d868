"""The lag of a server's event loop: how late a timer of ours fires, and where the loop is while it does not."""

import asyncio
import math
import threading
import time
import weakref
from contextvars import Context
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture.server import blockage
from otel_llm_inference.capture.server.unread import longest_unread
from otel_llm_inference.journal.events import LOOP_RECORD_NS, LoopBlocked, LoopLagged, LoopStopped
from otel_llm_inference.journal.events import LOOP_TICK_NS as TICK_NS
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hot import ById

BLOCKED_NS = 200_000_000  # of lag, from which the watchdog takes the loop's stack
LONGEST_BETWEEN_STACKS_NS = 5_000_000_000
CATCHES_UP_NS = 1_000_000_000  # after a pause, a server may need this long to read all that came meanwhile
KERNEL_TICK_NS = 10_000_000
_blocked_guard = guard("server.blocked")
_counts_from: float = 0


class LagTimer:
    """A repeating timer on an event loop, which records how late it fires."""

    def __init__(self, engine: str | None, serves_http: bool) -> None:
        self.engine, self.serves_http = engine, serves_http
        self._loop, self._thread = weakref.ref(asyncio.get_running_loop()), threading.current_thread()
        self._last_record = self._last_stack = 0
        self._lags: list[int] = []
        self._last_pause = (0, 0)  # its end and its length
        self._set(now := time.monotonic_ns())
        if now >= _counts_from:  # the first request may be the one that blocks it
            self._record(now)

    def pause_before(self, now: int, cycle: Any) -> int:
        """How much of a pause a request that is read now may have lain unread for. The timer may be yet to fire."""
        end, length = (now, now - self._due) if now - self._due > TICK_NS else self._last_pause
        if now - end >= CATCHES_UP_NS:
            return 0
        if (unread := longest_unread(cycle)) is None:
            return length if now - end < TICK_NS else 0
        during = min(length, unread - (now - end))
        return during if during > KERNEL_TICK_NS else 0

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
        self._set(now)
        if lag > TICK_NS or now - self._last_record >= LOOP_RECORD_NS:
            self._record(now)

    def _record(self, now: int) -> None:
        self._thread = threading.current_thread()
        launch.record(LoopLagged(self.engine, self._lags, self._thread.native_id or 0, self.serves_http))
        self._lags, self._last_record = [], now
        launch.flush_soon(self._look)

    def _look(self) -> None:
        """The watchdog calls this on its own thread, twice a second for as long as the loop runs."""
        if (loop := self._loop()) is None or not loop.is_running():
            self._last_record = 0
            launch.record(LoopStopped(self._thread.native_id or 0))
            return
        launch.flush_soon(self._look)
        now, due = time.monotonic_ns(), self._due
        if now - due >= BLOCKED_NS and now - self._last_stack >= min((now - due) // 8, LONGEST_BETWEEN_STACKS_NS):
            self._last_stack = now
            _blocked_guard.run(self._record_stack, due)

    def _record_stack(self, due: int) -> None:
        frames = blockage.frames_of(self._thread)
        waits_for_log = blockage.waits_for_log(self._thread, frames)
        if self._due == due:  # else the loop has run meanwhile
            thread = self._thread.native_id or 0
            launch.record(LoopBlocked(self.engine, thread, self.serves_http, due, frames, waits_for_log))


_timers: ById[LagTimer] = ById()  # by loop


def wait_for_client() -> None:
    """For a server that sends itself requests as it starts. Lag counts only once `client_arrived` has been called."""
    global _counts_from
    _counts_from = math.inf


def client_arrived(receipt: int) -> None:
    global _counts_from
    _counts_from = min(_counts_from, receipt)


def watch(engine: str | None, serves_http: bool = False) -> LagTimer:
    loop = asyncio.get_running_loop()
    if (timer := _timers.get(id(loop))) is None:
        timer = _timers.attach(loop, LagTimer(engine, serves_http))
    timer.engine, timer.serves_http = engine or timer.engine, serves_http or timer.serves_http
    return timer
