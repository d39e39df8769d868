"""Measures what it costs an engine to have more compute threads than cores.

Often it costs nothing: a GPU's worker leaves its pool asleep, and threads that share out large operations lose little
by taking turns. So the counts only say where to look, and the kernel's figures for each thread decide.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from otel_llm_inference.journal.events import ThreadPoolSeen
from otel_llm_inference.reporter.probes import kernel
from otel_llm_inference.reporter.probes.kernel import Allowance, Scheduled
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.requests.wasted import Crowding

# A look reads a file for each of what may be thousands of threads, so looks that find no cost grow further apart.
FIRST_GAP_NS, LONGEST_GAP_NS = 500_000_000, 16_000_000_000
MIN_CPU_NS = 100_000_000  # between two looks, for a verdict
MIN_LOST_SHARE = 0.15
SWITCH_NS = 6_000  # to put a thread to sleep and wake another. We measured 6 to 13 microseconds
# The least CPU time of a thread that takes part, as a share of the busiest thread's.
SPINNING_SHARE, WORKING_SHARE = 0.25, 0.01


class Worker(NamedTuple):
    """A process that runs steps: its pool, and the CPUs that it may use."""

    pool: ThreadPoolSeen
    allowance: Allowance

    @property
    def spins(self) -> bool:
        """OpenMP stops spinning once it sees more threads than CPUs. It sees neither a quota nor other processes."""
        return not self.pool.is_passive and self.pool.threads <= len(self.allowance.cpus)


def crowding_of(worker: Worker, workers: Sequence[Worker]) -> Crowding | None:
    """The limit that its threads and those of the other workers exceed most, with no cost yet."""
    own, found = worker.allowance, []
    beside = [each for each in workers if each.allowance.cpus & own.cpus]
    limits = [(beside, float(len(frozenset().union(*(each.allowance.cpus for each in beside)))), False)]
    if own.quota:
        limits.append(([each for each in workers if each.allowance.quota == own.quota], own.quota[0], True))
    for sharers, cores, is_quota in limits:
        unseen = max(0, worker.pool.local_ranks - len(workers))  # each has a launch of its own
        threads = sum(each.pool.threads for each in sharers) + unseen * worker.pool.threads
        if worker.pool.threads > 1 and threads > math.ceil(cores):
            found.append((threads / cores, Crowding(worker.pool.threads, len(sharers) + unseen, cores, is_quota, 0)))
    return max(found)[1] if found else None


def lost_share(worker: Worker, spent: Sequence[Scheduled], throttled: int) -> float:
    """The share of its pool's time that was lost, given what each thread of the process did between two looks."""
    least = max(each.on_cpu for each in spent) * (SPINNING_SHARE if worker.spins else WORKING_SHARE)
    pool = [each for each in spent if each.on_cpu >= least]
    if len(pool) <= worker.pool.threads // 2:
        return 0
    on_cpu, waiting, turns = map(sum, zip(*pool, strict=True))
    if not worker.spins:
        return min(1, turns * SWITCH_NS / on_cpu)
    # Every operation ends only when its last thread does, and the others burn the CPU that this one waits for.
    waiting = max(waiting, throttled)
    return waiting / (waiting + on_cpu)


class _Watch:
    """The last look at one worker's threads."""

    def __init__(self, pid: int) -> None:
        self.pid, self.due, self._gap = pid, 0, FIRST_GAP_NS
        self.crowding: Crowding | None = None
        self._main = kernel.Thread(pid, pid)
        self._threads: Mapping[int, Scheduled] = {}
        self._throttled = 0

    def look(self, worker: Worker, crowding: Crowding | None, time: int) -> None:
        if crowding is None:
            self.crowding, self._threads, self.due = None, {}, time + self._gap
            self._gap = min(LONGEST_GAP_NS, 2 * self._gap)
            return
        if not self._threads:
            self._gap = FIRST_GAP_NS
        threads, main = kernel.threads_of(self.pid), self._main.read()
        throttled, self.due = main.throttled if main else self._throttled, time + self._gap
        spent = [now.since(self._threads[id]) for id, now in threads.items() if id in self._threads]
        if spent:
            if sum(each.on_cpu for each in spent) < MIN_CPU_NS:
                return
            share = lost_share(worker, spent, throttled - self._throttled)
            self.crowding = crowding._replace(lost_share=share) if share >= MIN_LOST_SHARE else None
            # Requests are charged this share until the next look, even if the program has taken the advice meanwhile.
            self._gap = FIRST_GAP_NS if self.crowding else min(LONGEST_GAP_NS, 2 * self._gap)
            self.due = min(self.due, time + self._gap)
        self._threads, self._throttled = threads, throttled


class PoolProbe:
    """Looks at the thread pools of a launch's workers, and tells each engine of its worst."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._watches: dict[int, _Watch] = {}

    def read(self, time: int) -> None:
        engines = [each for each in self._launch.engines.values() if each.waste.pools and not each.has_ended]
        pools = {pid: pool for each in engines for pid, pool in _pools_of(each).items()}
        if pools.keys() != self._watches.keys():  # a new worker can crowd those that had room
            self._watches = {pid: self._watches.get(pid) or _Watch(pid) for pid in pools}
            for watch in self._watches.values():
                watch.due = min(watch.due, time + FIRST_GAP_NS)
        at_work = {pid for each in engines if each.steps.last_progress > time - FIRST_GAP_NS for pid in _pools_of(each)}
        at_work.update(pid for each in engines if each.steps.in_flight for pid in _pools_of(each))
        if due := [self._watches[pid] for pid in at_work if pools[pid].threads > 1 and self._watches[pid].due <= time]:
            workers = {pid: Worker(pool, it) for pid, pool in pools.items() if (it := kernel.allowance_of(pid))}
            for watch in due:
                if worker := workers.get(watch.pid):
                    watch.look(worker, crowding_of(worker, [*workers.values()]), time)
        for engine in engines:
            found = filter(None, (self._watches[pid].crowding for pid in _pools_of(engine)))
            engine.waste.crowding = max(found, key=lambda each: each.lost_share, default=None)


def _pools_of(engine: Engine) -> dict[int, ThreadPoolSeen]:
    return {pid: pool for pid, pool in engine.waste.pools.items() if pid in engine.pids}
