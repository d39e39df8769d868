"""Notices that an API server's event loop is blocked, and which requests that holds up."""

from collections import defaultdict, deque
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from otel_llm_inference.journal import events
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.freezes import Freezes
from otel_llm_inference.state.slowdowns.diagnosis import SERVER_CATCHES_UP_NS
from otel_llm_inference.state.slowdowns.slowdown import MAX_REQUESTS, Slowdown

# A health check can kill a frozen server before the limit. After this long, that is a stall all the same.
FATAL_BLOCK_NS = 5_000_000_000


@dataclass(eq=False)
class ServerStall:
    """A time in which an API server's event loop runs nothing."""

    engine: Engine
    pid: int
    since: int
    blocked: events.LoopBlocked | None  # none if no thread of the process could run
    requests: dict[str, None]  # that it holds up. Those that lie unread are known only once it is over


class ServerStallObserver:
    """The notices of API servers' stalls."""

    def server_stall_began(self, stall: ServerStall, time: int) -> None: ...

    def server_stall_ended(self, stall: ServerStall, time: int, has_recovered: bool) -> None:
        """If it has not recovered, its process has ended."""


@dataclass(eq=False)
class Loop:
    """One event loop that is expected to run."""

    engine: Engine
    pid: int
    serves_http: bool
    since: int  # it is blocked from this time on, which is in the future while all is well
    blocked: events.LoopBlocked | None = None
    seen_blocked: int = 0  # when that was last recorded
    excused_until: int = 0
    stall: ServerStall | None = None

    @property
    def has_clients(self) -> bool:
        """A program may block its own loop between requests. A server cannot know who waits in its sockets."""
        return self.serves_http or self.engine.open_requests.are_awaiting(self.pid)

    @property
    def is_in_step(self) -> bool:
        """An engine in the server's process is stuck too, and has a stall of its own."""
        step = self.engine.steps.running()
        return self.engine.scheduler.pid == self.pid and step is not None and step.time <= self.since


class ServerLoops:
    """The event loops of a launch's API servers. With a limit of 0 seconds they have no stalls."""

    def __init__(self, seconds: int, freezes: Freezes, observer: ServerStallObserver) -> None:
        self._limit, self._freezes, self._observer = seconds * 10**9, freezes, observer
        self._loops: dict[tuple[int, int], Loop] = {}  # by process and thread
        self._recovered: deque[tuple[ServerStall, int]] = deque()  # whose servers may have more victims to read
        self._replies: defaultdict[int, deque[tuple[int, Sequence[str]]]] = defaultdict(
            lambda: deque(maxlen=MAX_REQUESTS)
        )

    @property
    def stalls(self) -> list[ServerStall]:
        return [loop.stall for loop in self._loops.values() if loop.stall]

    def blocked(self, engine: Engine, time: int) -> list[Loop]:
        """The loops in front of this engine that keep clients waiting."""
        own = (each for each in self._loops.values() if each.engine.instance == engine.instance)
        return [each for each in own if each.since < time and each.has_clients and not each.is_in_step]

    def fatally_blocked(self) -> list[Loop]:
        """Those whose process has stalled if it ends now. Nothing says when a process was killed."""
        return [
            each
            for each in self._loops.values()
            if self._blocked_for(each, each.seen_blocked) >= FATAL_BLOCK_NS and each.has_clients and not each.is_in_step
        ]

    def replied(self, event: events.ServerReplied, time: int, pid: int) -> None:
        """A server sends the replies that a pause held back before its timer can tell of that pause."""
        self._replies[pid].append((event.ended or time, event.requests))

    def lagged(self, engine: Engine, event: events.LoopLagged, pause: Slowdown | None, time: int, pid: int) -> None:
        """The loop runs. The pause that it may have ended gets its victims and its stack."""
        before = self._loops.pop((pid, event.thread), None)
        if pause is not None:
            pause.requests = self._held_up(engine, pid, pause.start)
            pause.frames = before.blocked.frames if before and before.blocked else ()
        if before and (stall := before.stall):
            if pause is not None:  # which goes on to get the requests that lay unread
                pause.requests = stall.requests = stall.requests | pause.requests
            self._recovered.append((stall, time))
        if event.thread and not engine.has_ended:
            due = time + events.LOOP_RECORD_NS + events.LOOP_TICK_NS
            self._loops[pid, event.thread] = Loop(engine, pid, event.serves_http, due)

    def seen_blocked(self, engine: Engine, event: events.LoopBlocked, time: int, pid: int) -> None:
        if (loop := self._loops.get((pid, event.thread))) is None and not engine.has_ended:
            loop = self._loops[pid, event.thread] = Loop(engine, pid, event.serves_http, event.since)
        if loop is not None:
            loop.since, loop.blocked, loop.seen_blocked = event.since, event, time

    def stopped(self, pid: int, time: int, thread: int | None = None) -> None:
        """The program has stopped this loop. With no thread, it is shutting down, which may block any."""
        for key in [key for key in self._loops if key[0] == pid and thread in (None, key[1])]:
            if stall := self._loops.pop(key).stall:
                self._recovered.append((stall, time))

    def tick(self, time: int, excused: Container[int]) -> None:
        """`excused` has the processes whose silence has another explanation, such as a model that is being loaded."""
        for loop in self._loops.values():
            if loop.pid in excused:
                loop.excused_until = time
            elif loop.stall is None and 0 < self._limit < self._blocked_for(loop, time):
                if loop.has_clients and not loop.is_in_step:
                    self._begin_stall(loop, time)
                else:
                    loop.excused_until = time
        self.conclude(time - SERVER_CATCHES_UP_NS)

    def conclude(self, until: int) -> None:
        """Tell of the stalls that had ended by then."""
        while self._recovered and self._recovered[0][1] <= until:
            self._observer.server_stall_ended(*self._recovered.popleft(), has_recovered=True)

    def process_ended(self, pid: int, time: int) -> bool:
        """Return whether it ended in a stall."""
        for loop in self.fatally_blocked() if self._limit else ():
            if loop.pid == pid and loop.stall is None:
                self._begin_stall(loop, loop.seen_blocked)
        stalls = [each for each in self.stalls if each.pid == pid]
        self._loops = {key: loop for key, loop in self._loops.items() if loop.pid != pid}
        self._replies.pop(pid, None)
        for stall in stalls:
            self._observer.server_stall_ended(stall, time, has_recovered=False)
        return bool(stalls)

    def forget(self, engine: Engine) -> None:
        self._loops = {key: loop for key, loop in self._loops.items() if loop.engine is not engine}

    def _blocked_for(self, loop: Loop, time: int) -> int:
        return self._freezes.elapsed(max(loop.since, loop.excused_until), time)

    def _begin_stall(self, loop: Loop, time: int) -> None:
        since, requests = max(loop.since, loop.excused_until), self._held_up(loop.engine, loop.pid, time)
        loop.stall = ServerStall(loop.engine, loop.pid, since, loop.blocked, requests)
        self._observer.server_stall_began(loop.stall, time)

    def _held_up(self, engine: Engine, pid: int, since: int) -> dict[str, None]:
        return dict.fromkeys([*self._replied_after(pid, since), *_open_at(engine, pid)][:MAX_REQUESTS])

    def _replied_after(self, pid: int, since: int) -> Iterator[str]:
        return (id for ended, ids in self._replies.get(pid, ()) if ended > since for id in ids)


def blocked_in_words(blocked: events.LoopBlocked | None) -> str:
    if blocked is None:
        return "blocked"
    where = "".join(f" in {function} ({file}:{line})" for file, line, function in blocked.frames[-1:])
    return f"blocked{where}{' on a full stdout or stderr' * blocked.waits_for_log}"


def _open_at(engine: Engine, pid: int) -> Iterator[str]:
    """The requests whose clients still wait for this server. Other servers' clients do not."""
    for request in engine.open_requests.by_id.values():
        is_open = request.end is None or request.awaits_server or request.awaits_timed_reply
        if is_open and request.server_pid in (None, pid):
            yield request.id
