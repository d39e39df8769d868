"""The recent history of an engine's threads, from which a slowdown's share of each hindrance is read."""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from operator import itemgetter
from typing import NamedTuple

from otel_llm_inference.journal import events
from otel_llm_inference.state.scheduler import Thread

KEPT_READINGS = 512  # over a minute
BASELINE_READINGS = 15
LONGEST_UNSEEN_NS = 1_000_000_000
LATELY_NS = 1_000_000_000
WANTED_WAIT_SAMPLES, MAX_WAIT_LESSONS = 24, 150  # the reporter gives five lessons a second
Frame = tuple[str, int, str]
Frames = tuple[Frame, ...]


class Times(NamedTuple):
    """What the kernel says of a thread: running totals in nanoseconds, and whether it is stopped."""

    run_queue: int
    throttled: int
    on_cpu: int
    is_stopped: bool
    process_on_cpu: int  # all its threads


class _Reading(NamedTuple):
    """A thread's totals at one moment."""

    time: int
    times: Times
    collections: Sequence[int]


class Hindrances(NamedTuple):
    """What held a thread back between two moments, in nanoseconds more than usual."""

    stopped: int = 0
    run_queue: int = 0
    throttled: int = 0
    collections: Sequence[int] = (0,)  # by generation
    unseen: int = 0  # the reporter was held up too
    on_cpu: int | None = None  # in all, with its waits for one
    # Shares of the time, usual or not: a loop that spins when idle, or a model on the CPU, has no quiet baseline.
    queued_share: float = 0
    process_share: float = 0


class Evidence:
    """The recent readings and stack samples of one thread."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._readings: deque[_Reading] = deque(maxlen=KEPT_READINGS)
        self.stacks: deque[tuple[int, Frames]] = deque(maxlen=KEPT_READINGS)
        self.slow_times: deque[tuple[int, int]] = deque(maxlen=KEPT_READINGS)  # these show nothing of what is usual
        self.glances: deque[tuple[int, float]] = deque(maxlen=KEPT_READINGS)  # the share of each that found it stopped
        self.gil_holds: deque[tuple[int, events.GilHeld]] = deque(maxlen=KEPT_READINGS)  # by others in its process
        self.wait_lines: Counter[Frame] | None = None  # where it waits for the device, if it does so inside launches
        self._lessons = self._learnt_until = 0

    def add(self, time: int, times: Times, collections: Sequence[int]) -> None:
        """`collections` is its process's time in garbage collection so far, by generation."""
        self._readings.append(_Reading(time, times, collections))

    def learn_waits(self, waits: Sequence[tuple[int, int]]) -> bool:
        """Note its lines during these waits inside healthy launches, and return whether more stacks are wanted."""
        lines = self.wait_lines = self.wait_lines or Counter()
        if lines.total() >= WANTED_WAIT_SAMPLES or self._lessons >= MAX_WAIT_LESSONS or not waits:
            return False
        self._lessons += 1
        for time, frames in self.stacks:
            is_new_wait = time > self._learnt_until and any(start < time < end for start, end in waits)
            if is_new_wait and not any(start <= time <= end for start, end in self.slow_times):
                lines[frames[-1]] += 1
        self._learnt_until = waits[-1][1]
        return True

    def during(self, start: int, end: int) -> Hindrances:
        before = [each for each in self._readings if each.time <= start]
        inside = [each for each in self._readings if start < each.time < end]
        after = [each for each in self._readings if each.time >= end][:1]
        if len(readings := before[-1:] + inside + after) < 2:
            return Hindrances(unseen=end - start)
        baseline = [*islice(self._calm(before), BASELINE_READINGS)]
        scale = (readings[-1].time - readings[0].time) / (sum(b.time - a.time for a, b in baseline) or 1)
        now = _change(readings[0], readings[-1])
        usual = map(sum, zip((0, 0), *(_change(*each) for each in baseline), strict=True))
        run_queue, throttled = (round(a - b * scale) for a, b in zip(now, usual, strict=True))
        collections = [b - a for a, b in zip(readings[0].collections, readings[-1].collections, strict=True)]
        # A stop is seen only at a reading, and stands for the time round it.
        times = [each.time for each in inside]
        edges = [start, *((a + b) // 2 for a, b in pairwise(times)), end]
        stopped = sum(edges[at + 1] - edges[at] for at, each in enumerate(inside) if each.times.is_stopped)
        # Stops that come and go within a glance are a profiler's, and go on between glances too.
        if brief := [share for time, share in self.glances if start < time < end and share < 1]:
            stopped = max(stopped, round((end - start) * sum(brief) / len(brief)))
        unseen = sum(b - a for a, b in pairwise([start, *times, end]) if b - a > LONGEST_UNSEEN_NS)
        on_cpu = readings[-1].times.on_cpu - readings[0].times.on_cpu + max(0, run_queue)
        totals = now[0], readings[-1].times.process_on_cpu - readings[0].times.process_on_cpu
        shares = (each / (readings[-1].time - readings[0].time or 1) for each in totals)
        return Hindrances(stopped, run_queue, throttled, collections, unseen, on_cpu, *shares)

    def is_held_back(self, time: int) -> bool:
        """Whether it has been stopped, throttled or waiting for a core for half of the last second."""
        seen = self.during(time - LATELY_NS, time)
        return max(seen.stopped, seen.throttled, seen.run_queue) >= LATELY_NS / 2

    def _calm(self, readings: Sequence[_Reading]) -> Iterator[tuple[_Reading, _Reading]]:
        """Neighbours with no slowdown between them, the newest first."""
        slow = sorted(self.slow_times, key=itemgetter(1))
        for last, first in pairwise(reversed(readings)):
            while slow and slow[-1][0] >= last.time:
                slow.pop()
            if not slow or slow[-1][1] <= first.time:
                yield first, last


class Threads:
    """The evidence on each thread that the reporter watches. With no reporter, as in `top`, there is none."""

    def __init__(self) -> None:
        self.evidence: dict[Thread, Evidence] = {}

    def watch_only(self, threads: Collection[Thread]) -> None:
        self.evidence = {each: self.evidence.get(each) or Evidence(each[0]) for each in threads}

    def find(self, threads: Iterable[Thread]) -> list[Evidence]:
        return [self.evidence[each] for each in threads if each in self.evidence]

    def stack_sampled(self, event: events.StackSampled, time: int, pid: int) -> None:
        if evidence := self.evidence.get((pid, event.native_id)):
            evidence.stacks.append((time, tuple(event.frames)))

    def gil_held(self, event: events.GilHeld, time: int, pid: int) -> None:
        for evidence in self.evidence.values():
            if evidence.pid == pid:
                evidence.gil_holds.append((time, event))

    def time_halted(self, threads: Iterable[Thread], start: int, end: int) -> int:
        """The longest that one of these was seen stopped, or collecting garbage."""
        seen = (evidence.during(start, end) for evidence in self.find(threads))
        return min(end - start, max((max(each.stopped, sum(each.collections)) for each in seen), default=0))


def _change(first: _Reading, last: _Reading) -> tuple[int, int]:
    return last.times.run_queue - first.times.run_queue, last.times.throttled - first.times.throttled
