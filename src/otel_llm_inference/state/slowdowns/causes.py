"""Names a slowdown's cause, if something accounts for half of the time lost. A wrong cause is worse than none."""

import re
import statistics
from collections import Counter
from collections.abc import Container, Mapping, Sequence

from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.schema import attr
from otel_llm_inference.state.slowdowns.detector import Slowdown
from otel_llm_inference.state.slowdowns.evidence import Evidence, Frames, Hindrances

Cause = dict[str, AttributeValue]
_WAITS_FOR_DEVICE = re.compile(r"(^|\.)(synchronize|_?get_output|_wait_for_output|_to_list)$")
_WAITS_FOR_RANKS = re.compile(r"shm_broadcast\.py")
_WAITS_FOR_OTHERS = re.compile(r"shm_broadcast\.py|/zmq/|^zmq/")
_MIN_SAMPLES = 3  # one that a native call held up is taken wherever the GIL is next let go
_TIME_SLICES_NS = 10_000_000  # what a few turns of other processes on its core add to a step


def _cause(name: str, **more: AttributeValue) -> Cause:
    return {attr.SLOWDOWN_CAUSE: name, **more}


def of_engine(slowdown: Slowdown, threads: Sequence[Evidence], ranks: Mapping[int, int]) -> Cause:
    """The scheduler's thread is the first. `ranks` has the workers' processes, which may include the scheduler's."""
    half = slowdown.lost / 2
    if slowdown.compiling >= half:
        return _cause("compile")
    seen = [(each.pid, each.during(slowdown.start, slowdown.end)) for each in threads]
    is_in_worker = slowdown.more_outside < half
    suspects = _where_lost(slowdown, threads, ranks)
    if cause := _of_process(seen, half, suspects):
        return cause
    if seen and seen[0][1].unseen >= half:
        return _cause("unknown")
    may_be_jitter = _may_be_jitter(slowdown, [each for _, each in seen])
    has_waited = slowdown.more_outside + slowdown.more_launching < half <= slowdown.device_wait
    # A worker whose call keeps the GIL cannot send the result of the step before, and that too is waited for.
    if has_waited and not _were_calls_long(slowdown):
        return _cause("unknown") if may_be_jitter else _cause("device") | _lagging_rank(slowdown)
    if crowded := [(each.queued_share, pid) for pid, each in seen if pid in suspects and each.queued_share > 0.5]:
        return _cause("cpu_contention") | {attr.PID: max(crowded)[1]}
    if may_be_jitter:
        return _cause("unknown")
    workers = {*ranks.values()} or {each.pid for each in threads[:1]}
    were_asleep = [_was_asleep(each, half) for pid, each in seen if pid in workers]
    if is_in_worker and were_asleep and all(were_asleep) and not slowdown.shows_device_wait:  # as in every step
        return _cause("device") | _lagging_rank(slowdown)
    # A scheduler that is no worker only waits for them.
    losers = [each for each in threads if each.pid in workers] if is_in_worker else threads[:1]
    sampled = _stacks_where_lost(slowdown, losers, is_in_worker)
    waits = _WAITS_FOR_RANKS if is_in_worker else _WAITS_FOR_OTHERS
    stacks = Counter({key: count for key, count in sampled.items() if not _is_in(waits, key[1])})
    on_host = Counter({key: count for key, count in stacks.items() if not _is_device_wait(key[1])})
    if is_in_worker and on_host.total() < stacks.total() / 3:  # the worker waits for its device inside its call
        return _cause("device") | _lagging_rank(slowdown)
    if on_host:
        return _cause("host") | _hottest_line(on_host, sampled) | _lagging_rank(slowdown)
    is_unclear = has_waited or (is_in_worker and not slowdown.shows_device_wait)
    return _cause("unknown" if is_unclear else "host") | _lagging_rank(slowdown)


def of_server(pause: Slowdown, thread: Evidence | None, pid: int) -> Cause:
    cause = thread and _of_process([(pid, thread.during(pause.start, pause.end))], pause.lost / 2, {pid})
    if cause and attr.WAS_STOPPED not in cause:
        return cause
    return (cause or {}) | _cause("server") | {attr.PID: pid}


def _were_calls_long(slowdown: Slowdown) -> bool:
    return max(slowdown.rank_times.values(), default=0) - slowdown.expected >= slowdown.lost / 2


def _where_lost(slowdown: Slowdown, threads: Sequence[Evidence], ranks: Mapping[int, int]) -> set[int]:
    """The processes that the others may have waited for. One that spins as it waits also queues for a core."""
    if slowdown.more_outside >= slowdown.lost / 2:
        return {each.pid for each in threads[:1]}
    if not ranks or not _were_calls_long(slowdown):
        return {each.pid for each in threads}
    lagging = _lagging_rank(slowdown).get(attr.RANK)
    return {pid for rank, pid in ranks.items() if lagging in (None, rank)}


def _stacks_where_lost(
    slowdown: Slowdown, threads: Sequence[Evidence], is_in_worker: bool
) -> Counter[tuple[int, Frames]]:
    """Sampling begins late, and may catch only the ordinary part of a slow step, such as its wait for the device."""
    return Counter(
        (each.pid, frames)
        for each in threads
        for time, frames in each.stacks
        if slowdown.start <= time <= slowdown.end and slowdown.is_in_call(time) == is_in_worker
    )


def _collection(pid: int, seen: Hindrances, enough: float) -> Cause | None:
    if sum(seen.collections) < enough:
        return None
    return _cause("gc") | {attr.PID: pid, attr.GC_GENERATION: seen.collections.index(max(seen.collections))}


def _of_process(seen: Sequence[tuple[int, Hindrances]], enough: float, suspects: Container[int]) -> Cause | None:
    """In this order, since each of these also shows as those after it."""
    for pid, each in seen:
        if each.stopped >= enough:
            return _cause("cpu_contention") | {attr.PID: pid, attr.WAS_STOPPED: True}
    for pid, each in seen:
        if cause := _collection(pid, each, enough):
            return cause
    for pid, each in seen:
        if each.throttled >= enough:
            return _cause("cpu_throttled") | {attr.PID: pid}
    if queued := [(each.run_queue, pid) for pid, each in seen if pid in suspects and each.run_queue >= enough]:
        return _cause("cpu_contention") | {attr.PID: max(queued)[1]}
    return None


def _may_be_jitter(slowdown: Slowdown, seen: Sequence[Hindrances]) -> bool:
    """On a full CPU, threads that we do not read wait for a core too, and that looks like a slow host or device."""
    return slowdown.lost < slowdown.steps * _TIME_SLICES_NS and any(each.queued_share > 0.2 for each in seen)


def _was_asleep(seen: Hindrances, enough: float) -> bool:
    """A model on the CPU can work on other threads than the one that called it."""
    return seen.on_cpu is not None and seen.on_cpu < enough and seen.queued_share + seen.process_share < 0.5


def _is_in(files: re.Pattern[str], frames: Frames) -> bool:
    return any(files.search(file) for file, *_ in frames[-2:])


def _is_device_wait(frames: Frames) -> bool:
    return any(_WAITS_FOR_DEVICE.search(function) for *_, function in frames[-3:])


def _hottest_line(stacks: Counter[tuple[int, Frames]], sampled: Counter[tuple[int, Frames]]) -> Cause:
    """Samples of one busy function fall on its several lines, so the function is chosen first."""
    functions: Counter[tuple[int, str, str]] = Counter()
    for (pid, frames), count in stacks.items():
        functions[pid, frames[-1][0], frames[-1][2]] += count
    [(hottest, samples)] = functions.most_common(1)
    of_its_process = sum(count for (pid, _), count in sampled.items() if pid == hottest[0])
    if samples < max(_MIN_SAMPLES, stacks.total() / 3, of_its_process / 3):
        return {}
    pid, frames = next(key for key, _ in stacks.most_common() if (key[0], key[1][-1][0], key[1][-1][2]) == hottest)
    file, line, function = frames[-1]
    trace = "\n".join(f'File "{file}", line {line}, in {function}' for file, line, function in frames)
    return {attr.PID: pid, attr.FILE: file, attr.LINE: line, attr.FUNCTION: function, attr.STACKTRACE: trace}


def _lagging_rank(slowdown: Slowdown) -> Cause:
    if len(slowdown.rank_times) < 2:
        return {}
    (rank, longest), *others = slowdown.rank_times.most_common()
    return {attr.RANK: rank} if longest - statistics.median(time for _, time in others) >= slowdown.lost / 2 else {}
