"""Which HTTP requests wait for a thread of one of the server's pools, and which hold those threads meanwhile.

A pool takes its jobs in order, so their submissions and their ends say when each began. No job is wrapped.
"""

import threading
import time
from collections import Counter, OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from otel_llm_inference.journal.events import ThreadWait
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hook import Hook
from otel_llm_inference.patching.hot import ById, Hot

MIN_NS = 10_000_000  # of a wait that is recorded, and of a turn that can be blamed once it is over
MAX_ENDED_TURNS = 256
MAX_NAMED = 4  # as many as vLLM has tokenizer threads
MAX_STRETCHES = 64


@dataclass(eq=False, slots=True)
class Holder:
    """What an HTTP request's victims are told of it. Its id may become known only after it has held a thread."""

    id: str | None = None
    tenant: str | None = None


class Caller:
    """One HTTP request, as a user of thread pools. It waits while it has jobs in a pool and none of them runs."""

    def __init__(self, id: str | None = None) -> None:
        self.holder = Holder(id)
        self._waits: dict[str, tuple[int, Counter[Holder]]] = {}  # by part
        self._explained: deque[tuple[int, int]] = deque(maxlen=MAX_STRETCHES)

    def waited(self, part: str, start: int, end: int, shares: Counter[Holder]) -> None:
        nanoseconds, earlier = self._waits.get(part, (0, None))
        if earlier or len(shares) > MAX_STRETCHES:
            shares = Counter(dict(((earlier or Counter()) + shares).most_common(MAX_STRETCHES)))
        self._waits[part] = nanoseconds + end - start, shares
        self._explained.append((start, end))

    def claim(self, start: int, end: int) -> int:
        """How much of this time was neither a wait nor part of an earlier claim."""
        left, reached = end - start, start
        for first, last in sorted(self._explained.copy()):
            left -= max(0, min(last, end) - max(first, reached))
            reached = max(reached, last)
        self._explained.append((start, end))
        return left

    def waits(self) -> list[ThreadWait]:
        return [
            ThreadWait(
                part, nanoseconds, [(it.id, it.tenant, cost) for it, cost in shares.most_common() if it.id][:MAX_NAMED]
            )
            for part, (nanoseconds, shares) in self._waits.copy().items()
        ]


@dataclass(eq=False, slots=True)
class _Turn:
    """A time in which one request has jobs in a pool."""

    holder: Holder
    changed: int  # when its number of threads last did
    jobs: int = 0
    threads: int = 0
    began: int = 0  # when it first had one
    held: int = 0  # nanoseconds of threads, until it last changed

    def add_threads(self, count: int, now: int) -> None:
        self.held += self.threads * (now - self.changed)
        self.threads, self.changed, self.began = self.threads + count, now, self.began or now

    def held_between(self, start: int, now: int) -> int:
        """Its use of threads is taken to be even."""
        end = now if self.threads else self.changed
        held = self.held + self.threads * (now - self.changed)
        return held * max(0, end - max(start, self.began)) // max(1, end - self.began)


class Pool:
    """The jobs of one executor. They are submitted on the event loop, and end on the executor's threads."""

    def __init__(self, part: str, size: int) -> None:
        self._part, self._size = part, size
        self._turns: dict[Caller, _Turn] = {}
        self._queued: OrderedDict[object, Caller] = OrderedDict()  # by job, in order
        self._running: dict[object, Caller] = {}
        self._ended: deque[_Turn] = deque(maxlen=MAX_ENDED_TURNS)
        self._lock = threading.RLock()

    def submitted(self, job: object, caller: Caller, now: int) -> None:
        with self._lock:
            self._turns.setdefault(caller, _Turn(caller.holder, now)).jobs += 1
            self._queued[job] = caller
            self._start_next(now)

    def ended(self, job: object, now: int) -> None:
        """It may have been cancelled before it began."""
        with self._lock:
            had_thread = job in self._running
            caller = (self._running if had_thread else self._queued).pop(job)
            turn = self._turns[caller]
            turn.jobs -= 1
            if had_thread:
                turn.add_threads(-1, max(now, turn.changed))
            elif not turn.jobs:
                self._end_wait(caller, turn, now)
            if not turn.jobs:
                del self._turns[caller]
            if turn.held >= MIN_NS and not turn.threads and turn not in self._ended:
                self._ended.append(turn)
            self._start_next(now)

    def _start_next(self, now: int) -> None:
        if self._queued and len(self._running) < self._size:
            job, caller = self._queued.popitem(last=False)
            self._running[job] = caller
            if not (turn := self._turns[caller]).threads:
                self._end_wait(caller, turn, now)
            turn.add_threads(1, max(now, turn.changed))

    def _end_wait(self, caller: Caller, turn: _Turn, now: int) -> None:
        """Every thread was busy throughout, so each accounts for an equal part of the wait."""
        if now - (start := turn.changed) >= MIN_NS:
            shares: Counter[Holder] = Counter()
            for other in {*self._ended, *(self._turns[each] for each in self._running.values())}:
                if other.holder is not turn.holder and (held := other.held_between(start, now) // self._size):
                    shares[other.holder] += held
            caller.waited(self._part, start, now, shares)


caller: ContextVar[Caller | None] = ContextVar("otel_llm_inference.caller", default=None)
_pools: ById[Pool] = ById()  # by executor
_parts_by_function: dict[str, str] = {}
_guard = guard("server.threads")


def watch(executor: object, part: str) -> None:
    """`part` is the part of a request's time in which it waits for one of this executor's threads."""
    if id(executor) not in _pools and isinstance(executor, ThreadPoolExecutor):
        _pools.attach(executor, Pool(part, executor._max_workers))
        patcher.apply_to_class(ThreadPoolExecutor, [_SUBMIT])


def watch_pool_of(function: str, part: str) -> None:
    """For an event loop's default executor, which is out of reach until it is given a function of this name."""
    _parts_by_function[function] = part
    patcher.apply_to_class(ThreadPoolExecutor, [_SUBMIT])


def _submit(executor: object, function: object) -> tuple[Pool, int] | None:
    if _parts_by_function and (part := _parts_by_function.get(getattr(function, "__name__", ""))):
        watch(executor, part)
    return None if (pool := _pools.get(id(executor))) is None else (pool, time.monotonic_ns())


def _submitted(state: tuple[Pool, int], executor: object, _: object, future: Any, error: BaseException | None) -> None:
    if error is None:
        pool, began = state
        pool.submitted(job := object(), caller.get() or Caller(), began)
        future.add_done_callback(partial(_end, pool, job))


def _end(pool: Pool, job: object, future: Any) -> None:
    _guard.run(pool.ended, job, time.monotonic_ns())


_SUBMIT = Hook(_guard.name, "submit", Hot(_submit, _submitted))
