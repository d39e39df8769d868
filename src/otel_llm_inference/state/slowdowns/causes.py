"""Names a slowdown's cause. Each rule looks for one kind of evidence, and the first rule that finds it decides.

Evidence must account for half of the time lost, since a wrong cause is worse than none.
"""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from otel_llm_inference.state.slowdowns.evidence import LATELY_NS, Evidence, Frame, Frames
from otel_llm_inference.state.slowdowns.slowdown import Slowdown

MIN_SAMPLES = 3  # a sample that a native call held up is taken wherever the GIL is next let go
TIME_SLICES_NS = 10_000_000  # what a few turns of other processes on its core add to a step
GIL_WAITS_A_STEP = 3  # while the loop waits for a result
GIL_WAIT_SHARE = 0.2  # of the watchdog's time, beside a thread that never lets go unasked
_WAITS_FOR_DEVICE = re.compile(r"(^|\.)(synchronize|_?get_output|_wait_for_output|_to_list)$")
_WAITS_FOR_RANKS = re.compile(r"shm_broadcast\.py")
_WAITS_FOR_OTHERS = re.compile(r"shm_broadcast\.py|/zmq/|^zmq/")
Samples = Counter[tuple[int, Frames]]  # by process and stack


class Cause(NamedTuple):
    """A slowdown's cause, with what is known of where it lay."""

    name: str
    pid: int | None = None
    rank: int | None = None  # whose host lagged behind the others, or whose GPU alone was throttled
    was_stopped: bool = False
    generation: int | None = None  # of the garbage collections
    frames: Frames = ()  # the stack that was seen most, the innermost last
    awaited_rank: int | None = None  # the data-parallel rank that was waited for
    thread: str | None = None  # that kept the GIL


UNKNOWN = Cause("unknown")


class _Case:
    """The facts about one slowdown that the rules read. The first of `threads` is the scheduler's."""

    def __init__(self, slowdown: Slowdown, threads: Sequence[Evidence], ranks: Mapping[int, int]) -> None:
        self.slowdown, self.threads, self.ranks = slowdown, threads, ranks
        self.half = slowdown.lost / 2
        self.seen = [(each.pid, each.during(slowdown.start, slowdown.end)) for each in threads]
        self.workers = {*ranks.values()} or {each.pid for each in threads[:1]}
        # Where the loop spent the lost time: outside the workers' calls, in them, or waiting for their results.
        self.is_outside_calls = slowdown.more_outside >= self.half
        self.is_in_wait = slowdown.more_outside + slowdown.more_launching < self.half <= slowdown.device_wait
        self.is_blocking = not (self.is_outside_calls or slowdown.shows_device_wait)
        self.were_calls_long = max(slowdown.rank_times.values(), default=0) - slowdown.expected >= self.half

    @cached_property
    def lagging_rank(self) -> int | None:
        """By host time, which cannot show a slow GPU: ranks launch alike, and then all wait in a collective."""
        if len(self.slowdown.rank_times) < 2:
            return None
        (rank, longest), *others = self.slowdown.rank_times.most_common()
        return rank if longest - statistics.median(time for _, time in others) >= self.half else None

    @cached_property
    def waited_for(self) -> set[int]:
        """The processes that the others may have waited for. One that spins as it waits also queues for a core."""
        if self.is_outside_calls:
            return {each.pid for each in self.threads[:1]}
        if not self.ranks or not self.were_calls_long:
            return {each.pid for each in self.threads}
        return {pid for rank, pid in self.ranks.items() if self.lagging_rank in (None, rank)}

    @cached_property
    def may_be_time_slices(self) -> bool:
        """On a full CPU, threads that we do not read wait for a core too, and that looks like a slow host or device."""
        is_small = self.slowdown.lost < self.slowdown.steps * TIME_SLICES_NS
        return is_small and any(each.queued_share > 0.2 for _, each in self.seen)

    @cached_property
    def samples(self) -> Samples:
        """The stacks from the part of each step, and from the processes, in which the time was lost."""
        slowdown, is_in_calls = self.slowdown, not self.is_outside_calls
        threads = [each for each in self.threads if each.pid in self.workers] if is_in_calls else self.threads[:1]
        return Counter(
            (each.pid, frames)
            for each in threads
            for time, frames in each.stacks
            if slowdown.start <= time <= slowdown.end and slowdown.is_in_call(time) == is_in_calls
        )

    @cached_property
    def own_samples(self) -> Samples:
        """Of those, the ones that are not waiting for another process."""
        waits = _WAITS_FOR_OTHERS if self.is_outside_calls else _WAITS_FOR_RANKS
        return Counter(
            {key: n for key, n in self.samples.items() if not any(waits.search(it[0]) for it in key[1][-2:])}
        )

    @cached_property
    def host_samples(self) -> Samples:
        """Of those, the ones that are not waiting for the device either."""
        own = self.own_samples.items()
        return Counter(
            {key: n for key, n in own if not _waits_for_device(key[1]) and key[1][-1] not in self.wait_lines}
        )

    @cached_property
    def wait_lines(self) -> set[Frame]:
        """The lines at which its healthy launches were seen to wait for the device."""
        counts = (each.wait_lines for each in self.threads if each.wait_lines)
        return {line for lines in counts for line, n in lines.items() if n >= max(MIN_SAMPLES, lines.total() / 8)}

    @cached_property
    def may_be_wait_in_launch(self) -> bool:
        """The time went to launches of a kind that waits for the device, where a slow host looks just the same."""
        return self.is_in_wait and any(each.wait_lines is not None for each in self.threads)


def _waits_for_device(frames: Sequence[Frame]) -> bool:
    return any(_WAITS_FOR_DEVICE.search(function) for _, _, function in frames[-3:])


def _compile(case: _Case) -> Cause | None:
    """A compile ran in its steps."""
    return Cause("compile") if case.slowdown.compiling >= case.half else None


def _frozen(case: _Case) -> Cause | None:
    """The reporter did not run either, and no process recorded anything."""
    return Cause("cpu_contention", was_stopped=True) if case.slowdown.frozen >= case.half else None


def _stopped(case: _Case) -> Cause | None:
    """The kernel showed a process as stopped."""
    stopped = (pid for pid, each in case.seen if each.stopped >= case.half)
    return next((Cause("cpu_contention", pid, was_stopped=True) for pid in stopped), None)


def _garbage_collection(case: _Case) -> Cause | None:
    """A process timed its own collections."""
    for pid, each in case.seen:
        if sum(each.collections) >= case.half:
            return Cause("gc", pid, generation=each.collections.index(max(each.collections)))
    return None


def _throttled(case: _Case) -> Cause | None:
    """A process's cgroup was throttled for longer than usual."""
    return next((Cause("cpu_throttled", pid) for pid, each in case.seen if each.throttled >= case.half), None)


def _waited_for_a_core(case: _Case) -> Cause | None:
    """A process that the others waited for was in the run queue for longer than usual."""
    queued = [
        (each.run_queue, pid) for pid, each in case.seen if pid in case.waited_for and each.run_queue >= case.half
    ]
    return Cause("cpu_contention", max(queued)[1]) if queued else None


def _waited_for_another_rank(case: _Case) -> Cause | None:
    """Its worker waited for other data-parallel ranks to reach the collective that comes before each pass."""
    if (waits := case.slowdown.rank_waits).total() < case.half:
        return None
    [(rank, waited)] = waits.most_common(1)
    return Cause("other_rank", awaited_rank=rank if waited >= case.half else None)


def _kept_from_the_gil(case: _Case) -> Cause | None:
    """Another thread kept the GIL for half of the time lost, or of the time for which stacks were sampled."""
    slowdown = case.slowdown
    for each in (each for each in case.threads if each.pid in case.waited_for):
        held: Counter[tuple[str, Frames]] = Counter()
        waits = []
        for time, hold in each.gil_holds:
            overlap = min(time, slowdown.end) - max(hold.since, slowdown.start)
            if overlap > 0 and not _waits_for_device(hold.frames):  # CUDA spins there, without the GIL
                held[hold.thread, tuple(hold.frames)] += min(overlap, round(hold.waited / GIL_WAIT_SHARE))
                waits.append(hold.waited)
        sampled = [time for time, _ in each.stacks if slowdown.start <= time <= slowdown.end]
        needed = min(case.half, (sampled[-1] - sampled[0]) / 2) if len(sampled) >= MIN_SAMPLES else case.half
        if not held or held.total() < needed:
            continue
        if not case.is_in_wait or slowdown.steps * GIL_WAITS_A_STEP * statistics.mean(waits) >= case.half:
            [((thread, frames), _)] = held.most_common(1)
            return Cause("gil", each.pid, frames=frames, thread=thread)
    return None


def _not_watched(case: _Case) -> Cause | None:
    """The reporter was held up too, so the rules above may have missed their evidence."""
    return UNKNOWN if case.seen and case.seen[0][1].unseen >= case.half else None


def _near_a_gil_holder(case: _Case) -> Cause | None:
    """It was over before stacks could be sampled, and another thread kept the GIL about then."""
    start, end = case.slowdown.start, case.slowdown.end
    for each in case.threads:
        near = (hold for time, hold in each.gil_holds if start - LATELY_NS < time and hold.since < end)
        is_sampled = sum(start <= time <= end for time, _ in each.stacks) >= MIN_SAMPLES
        if not is_sampled and any(not _waits_for_device(hold.frames) for hold in near):
            return UNKNOWN
    return None


def _waited_for_results(case: _Case) -> Cause | None:
    """The loop only waited longer for results.

    That is not enough if the calls were long too: a worker that keeps the GIL cannot send the step before's result.
    """
    if not case.is_in_wait or case.were_calls_long:
        return None
    return UNKNOWN if case.may_be_time_slices else Cause("device")


def _mostly_waits_for_a_core(case: _Case) -> Cause | None:
    """A process that the others waited for was in the run queue for over half of the time, usual or not."""
    crowded = [(it.queued_share, pid) for pid, it in case.seen if pid in case.waited_for and it.queued_share > 0.5]
    return Cause("cpu_contention", max(crowded)[1]) if crowded else None


def _time_slices(case: _Case) -> Cause | None:
    """Each step lost so little, on so full a CPU, that host and device cannot be told apart."""
    return UNKNOWN if case.may_be_time_slices else None


def _workers_slept(case: _Case) -> Cause | None:
    """The workers always wait for their device inside their calls, and used no CPU for the time lost."""
    return Cause("device") if case.is_blocking and _have_slept(case) else None


def _have_slept(case: _Case) -> bool:
    asleep = [
        # A model on the CPU can work on other threads than the one that called it.
        each.on_cpu is not None and each.on_cpu < case.half and each.queued_share + each.process_share < 0.5
        for pid, each in case.seen
        if pid in case.workers
    ]
    return bool(asleep) and all(asleep)


def _workers_synchronised(case: _Case) -> Cause | None:
    """Over two thirds of the workers' stacks wait for the device."""
    have_waited = not case.is_outside_calls and case.host_samples.total() < case.own_samples.total() / 3
    return Cause("device") if have_waited else None


def _workers_hardly_ran(case: _Case) -> Cause | None:
    """On a full CPU a worker that waits in its calls queues too much to count as asleep, but its stacks are no work."""
    shares = [each.process_share for pid, each in case.seen if pid in case.workers and each.queued_share > 0.2]
    return UNKNOWN if case.is_blocking and shares and max(shares) < 0.2 else None


def _waits_not_told_apart(case: _Case) -> Cause | None:
    """Launches wait for the device at a line that is not known, and CUDA spins as it waits, so no line shows work."""
    if not case.may_be_wait_in_launch or (case.wait_lines and case.own_samples):
        return None
    return Cause("device") if _have_slept(case) else UNKNOWN


def _busy_on_the_host(case: _Case) -> Cause | None:
    """The stacks show Python at work. A line is named if its function has a third of them."""
    if not case.host_samples:
        return None
    # Samples of one busy function fall on its several lines, so the function is chosen first.
    functions: Counter[tuple[int, str, str]] = Counter()
    for (pid, frames), count in case.host_samples.items():
        functions[pid, frames[-1][0], frames[-1][2]] += count
    [(hottest, samples)] = functions.most_common(1)
    of_its_process = sum(count for (pid, _), count in case.samples.items() if pid == hottest[0])
    if samples < max(MIN_SAMPLES, case.host_samples.total() / 3, of_its_process / 3):
        return Cause("host", rank=case.lagging_rank)
    stacks = (key for key, _ in case.host_samples.most_common())
    pid, frames = next((pid, frames) for pid, frames in stacks if (pid, frames[-1][0], frames[-1][2]) == hottest)
    return Cause("host", pid, case.lagging_rank, frames=frames)


def _host_time_grew(case: _Case) -> Cause | None:
    """There are no stacks, but the time went where the loop does not wait for the device."""
    is_host = not case.is_in_wait and (case.is_outside_calls or case.slowdown.shows_device_wait)
    return Cause("host", rank=case.lagging_rank) if is_host else None


Rule = Callable[[_Case], Cause | None]
# Each of these also shows as those after it, so their order matters.
_RULES_FOR_ANY_PROCESS: Sequence[Rule] = _frozen, _stopped, _garbage_collection, _throttled, _waited_for_a_core
ENGINE_RULES: Sequence[Rule] = (
    _compile,
    *_RULES_FOR_ANY_PROCESS,
    _waited_for_another_rank,
    _kept_from_the_gil,
    _not_watched,
    _near_a_gil_holder,
    _waited_for_results,
    _mostly_waits_for_a_core,
    _time_slices,
    _workers_slept,
    _workers_synchronised,
    _workers_hardly_ran,
    _waits_not_told_apart,
    _busy_on_the_host,
    _host_time_grew,
)


def of_engine(slowdown: Slowdown, threads: Sequence[Evidence], ranks: Mapping[int, int]) -> Cause:
    """The scheduler's thread is the first. `ranks` has the workers' processes, which may include the scheduler's."""
    case = _Case(slowdown, threads, ranks)
    return _first(ENGINE_RULES, case) or UNKNOWN


def of_server(pause: Slowdown, threads: Sequence[Evidence], pid: int) -> Cause:
    """A server's pause is its own doing, unless it was collecting garbage or short of CPU."""
    cause = _first(_RULES_FOR_ANY_PROCESS, _Case(pause, threads, {}))
    if cause is None:
        return Cause("server", pid, frames=tuple(pause.frames))
    return Cause("server", pid, was_stopped=True) if cause.was_stopped else cause


def _first(rules: Sequence[Rule], case: _Case) -> Cause | None:
    return next(filter(None, (rule(case) for rule in rules)), None)
