"""Holds each slowdown until the evidence for all of it is in, and then gives it its cause."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from otel_llm_inference.journal import events
from otel_llm_inference.state.freezes import Freezes
from otel_llm_inference.state.scheduler import Scheduler, Thread
from otel_llm_inference.state.slowdowns import causes
from otel_llm_inference.state.slowdowns.causes import Cause
from otel_llm_inference.state.slowdowns.evidence import Threads
from otel_llm_inference.state.slowdowns.slowdown import MAX_REQUESTS, Slowdown

KEPT_SLOWDOWNS = 16
SERVER_CATCHES_UP_NS = 1_000_000_000
LOOP_PAUSE_NS = 150_000_000  # of lag. Up to a tick of the timer comes on top of that
LOOP_RUN_TICKS, LOOP_RUN_LAG_NS = 20, 30_000_000  # the median lag of so many ticks


class SlowdownObserver:
    """The notice of a slowdown."""

    def slowdown_diagnosed(self, engine: str, slowdown: Slowdown, cause: Cause) -> None: ...


class _Pending(NamedTuple):
    """A slowdown that has ended and has no cause yet."""

    scheduler: Scheduler
    slowdown: Slowdown
    server_pid: int | None  # if it is a server's event loop that lost the time

    def threads(self) -> list[Thread]:
        return [(self.server_pid, self.server_pid)] if self.server_pid else list(self.scheduler.threads())


class Diagnosis:
    """The slowdowns of a launch's engines and servers, and the evidence on its threads."""

    def __init__(self, freezes: Freezes, observer: SlowdownObserver) -> None:
        self.threads = Threads()
        self._freezes, self._observer = freezes, observer
        self._pending: deque[_Pending] = deque()
        self._recent: deque[tuple[str, Slowdown]] = deque(maxlen=KEPT_SLOWDOWNS)  # of engines, with their instances
        self._lags: defaultdict[int, list[int]] = defaultdict(list)  # the short ones since the last verdict, by server

    def threads_of_interest(self) -> set[Thread]:
        """Those of servers, and those with evidence on a slowdown that waits for its cause."""
        awaited = {thread for each in self._pending for thread in each.threads()}
        return {(pid, pid) for pid in self._lags} | (awaited & self.threads.evidence.keys())

    def time_halted(self, scheduler: Scheduler, start: int, end: int) -> int:
        """For how long one of an engine's processes was seen not to run."""
        return max(self._freezes.within(start, end), self.threads.time_halted(scheduler.threads(), start, end))

    def engine_slowed(self, scheduler: Scheduler, slowdown: Slowdown) -> None:
        self._recent.append((scheduler.instance, slowdown))
        self._add(_Pending(scheduler, slowdown, None))

    def find_server_pause(self, lags: Sequence[int], time: int, pid: int) -> Slowdown | None:
        """An event loop loses time in one long lag, which is recorded at once, or in many short ones."""
        run = self._lags[pid]
        if lags and lags[-1] >= LOOP_PAUSE_NS:
            run.clear()
            return Slowdown(0, time - lags[-1], time, lost=lags[-1])
        run += lags
        if len(run) < LOOP_RUN_TICKS:
            return None
        self._lags[pid] = []
        if sum(each >= LOOP_RUN_LAG_NS for each in run) < len(run) / 2:
            return None
        return Slowdown(0, time - sum(run) - len(run) * events.LOOP_TICK_NS, time, lost=sum(run))

    def server_paused(self, scheduler: Scheduler, pause: Slowdown, pid: int) -> None:
        self._add(_Pending(scheduler, pause, pid))

    def request_received(self, event: events.RequestReceived, pid: int) -> None:
        """A server reads a request that arrived during its pause only afterwards."""
        for each in self._pending:
            is_victim = each.server_pid == pid and (event.arrival < each.slowdown.end or event.lag_before)
            if is_victim and len(each.slowdown.requests) < MAX_REQUESTS:
                each.slowdown.requests[event.request] = None

    def process_ended(self, pid: int) -> None:
        self._lags.pop(pid, None)

    def tick(self, time: int) -> None:
        pending = self._pending
        while pending and time - pending[0].slowdown.end > (SERVER_CATCHES_UP_NS if pending[0].server_pid else 0):
            self._diagnose(pending.popleft())

    def conclude(self, instance: str | None = None) -> None:
        """No more evidence will come for this instance; with none, for any."""
        for each in [each for each in self._pending if instance in (None, each.scheduler.instance)]:
            self._pending.remove(each)
            self._diagnose(each)

    def discard_pending(self) -> None:
        self._pending.clear()

    def _add(self, pending: _Pending) -> None:
        for evidence in self.threads.find(pending.threads()):
            evidence.slow_times.append((pending.slowdown.start, pending.slowdown.end))
        self._pending.append(pending)

    def _diagnose(self, pending: _Pending) -> None:
        (scheduler, slowdown, server_pid), threads = pending, self.threads.find(pending.threads())
        slowdown.frozen = self._freezes.within(slowdown.start, slowdown.end)
        if server_pid is None:
            cause = causes.of_engine(slowdown, threads, scheduler.ranks)
        else:
            cause = causes.of_server(slowdown, threads, server_pid)
            has_own_cause = cause.name == "server" and server_pid != scheduler.pid
            if not slowdown.requests or self._is_the_engines_too(scheduler, slowdown, has_own_cause):
                return
        self._observer.slowdown_diagnosed(scheduler.engine, slowdown, cause)

    def _is_the_engines_too(self, scheduler: Scheduler, pause: Slowdown, has_own_cause: bool) -> bool:
        """What holds up the server and the engine together is counted once. Steps that go on share no pause."""
        return any(
            min(it.longest if has_own_cause else it.lost, min(it.end, pause.end) - max(it.start, pause.start))
            >= pause.lost / 2
            for instance, it in self._recent
            if instance == scheduler.instance
        )
