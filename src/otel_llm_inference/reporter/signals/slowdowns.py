"""Gathers evidence while engines run, and sends each slowdown once the evidence for all of it is in."""

import time as clock
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from otel_llm_inference import ids
from otel_llm_inference.journal import events
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.probes import kernel
from otel_llm_inference.reporter.probes.forensics import Forensics
from otel_llm_inference.reporter.probes.nvml import Throttling
from otel_llm_inference.reporter.signals import descriptions
from otel_llm_inference.schema import attr, metric, registry, span
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.slowdowns import causes
from otel_llm_inference.state.slowdowns.detector import MAX_REQUESTS, Slowdown
from otel_llm_inference.state.slowdowns.evidence import Evidence
from otel_llm_inference.state.slowdowns.loop_lag import LoopLag

READ_EVERY_NS = 100_000_000
SAMPLE_NS = 300_000_000  # until a little after the next look
LONGEST_SAMPLING_NS = 5_000_000_000  # of one slowdown
KEPT_SLOWDOWNS = 16
SERVER_CATCHES_UP_NS = 1_000_000_000


class _Due(NamedTuple):
    engine: Engine
    slowdown: Slowdown
    server_pid: int | None


class SlowdownExport:
    def __init__(self, launch: Launch, spans: Spans, metrics: Metrics, forensics: Forensics | None) -> None:
        self._launch = launch
        self._spans = spans
        self._metrics = metrics
        self._forensics = forensics
        self._threads: dict[tuple[int, int], Evidence] = {}
        self._servers: defaultdict[int, LoopLag] = defaultdict(LoopLag)  # by pid
        self._throttling = Throttling()
        self._due: deque[_Due] = deque()
        self._under_way_since: dict[str, int] = {}
        self._recent: deque[tuple[str, Slowdown]] = deque(maxlen=KEPT_SLOWDOWNS)  # of engines, with their instances
        self._last_read = 0

    def start_at_zero(self, engine: Engine) -> None:
        for cause in registry.ATTRIBUTES[attr.SLOWDOWN_CAUSE].values:
            self._metrics.add(metric.SLOWDOWN_TIME, engine.labelled((attr.SLOWDOWN_CAUSE, cause)), 0.0)

    def ended(self, engine: Engine, slowdown: Slowdown) -> None:
        self._recent.append((engine.instance, slowdown))
        self._mark_slow(_threads_of(engine), slowdown)
        if not self._spans.is_muted:
            self._due.append(_Due(engine, slowdown, None))

    def time_halted(self, engine: Engine, start: int, end: int) -> int:
        longest = 0
        for key in _threads_of(engine):
            if (evidence := self._threads.get(key)) and self._forensics is not None:
                evidence.read_past(end, clock.monotonic_ns(), self._forensics.collection_times(key[0]))
                seen = evidence.during(start, end)
                longest = max(longest, seen.stopped, sum(seen.collections))
        return min(longest, end - start)

    def stack_sampled(self, event: events.StackSampled, time: int, pid: int) -> None:
        if evidence := self._threads.get((pid, event.native_id)):
            evidence.stacks.append((time, tuple(event.frames)))

    def loop_lagged(self, event: events.LoopLagged, time: int, pid: int) -> None:
        lost = self._servers[pid].add(event.lags, time)
        if lost and not self._spans.is_muted and (engine := self._launch.served_by(event.engine)):
            pause = Slowdown(engine.steps.number, lost.start)
            pause.end, pause.lost = time, lost.nanoseconds
            self._mark_slow([(pid, pid)], pause)
            self._add_held_up(engine, pause)
            self._due.append(_Due(engine, pause, pid))

    def request_received(self, event: events.RequestReceived, time: int, pid: int) -> None:
        for due in self._due:
            if due.server_pid == pid and (event.arrival < due.slowdown.end or event.lag_before):
                due.slowdown.requests[event.request] = None

    def tick(self, time: int) -> None:
        if (now := clock.monotonic_ns()) - self._last_read >= READ_EVERY_NS and self._forensics is not None:
            self._last_read = now
            self._gather(self._forensics, time, now)
        while self._due and time - self._due[0].slowdown.end > (SERVER_CATCHES_UP_NS if self._due[0].server_pid else 0):
            self._send(*self._due.popleft())

    def process_ended(self, pid: int) -> None:
        self._servers.pop(pid, None)

    def forget(self, engine: Engine) -> None:
        self._under_way_since.pop(engine.key, None)
        for due in [each for each in self._due if each.engine is engine]:
            self._due.remove(due)
            self._send(*due)

    def close(self) -> None:
        while self._due:
            self._send(*self._due.popleft())

    def _gather(self, forensics: Forensics, time: int, now: int) -> None:
        engines = [engine for engine in self._launch.engines.values() if not engine.has_ended]
        wanted = {*(key for each in engines for key in _threads_of(each)), *((pid, pid) for pid in self._servers)}
        needed = {key for due in self._due for key in (*_threads_of(due.engine), (due.server_pid, due.server_pid))}
        for key in self._threads.keys() - wanted - needed:
            del self._threads[key]
        for key in wanted:
            if key not in self._threads:
                self._threads[key] = Evidence(key[0], kernel.Thread(*key))
            self._threads[key].read(now, forensics.collection_times(key[0]))
        for engine in engines:
            if now - time > SAMPLE_NS or not engine.slowdowns.is_under_way(time):
                self._under_way_since.pop(engine.key, None)
            elif now - self._under_way_since.setdefault(engine.key, now) < LONGEST_SAMPLING_NS:
                # A stack says nothing of a process that is kept off its core, and costs it what little time it has.
                running = {key[0] for key in _threads_of(engine) if not self._threads[key].is_held_back(now)}
                forensics.sample_stacks(running, SAMPLE_NS)
                self._throttling.ask()

    def _mark_slow(self, threads: Iterable[tuple[int, int]], slowdown: Slowdown) -> None:
        for evidence in filter(None, map(self._threads.get, threads)):
            evidence.slow_times.append((slowdown.start, slowdown.end))

    def _add_held_up(self, engine: Engine, pause: Slowdown) -> None:
        for id, request in engine.open_requests.by_id.items():
            if len(pause.requests) < MAX_REQUESTS and (request.end is None or request.awaits_server):
                pause.requests[id] = None

    def _send(self, engine: Engine, slowdown: Slowdown, server_pid: int | None) -> None:
        if server_pid is None:
            threads = [self._threads[key] for key in _threads_of(engine) if key in self._threads]
            cause = causes.of_engine(slowdown, threads, engine.ranks)
        else:
            cause = causes.of_server(slowdown, self._threads.get((server_pid, server_pid)), server_pid)
            has_own_cause = cause[attr.SLOWDOWN_CAUSE] == "server" and server_pid != engine.scheduler_pid
            if not slowdown.requests or self._is_the_engines_too(engine, slowdown, has_own_cause):
                return
        name = str(cause[attr.SLOWDOWN_CAUSE])
        known = engine.attributes | cause | descriptions.id_list(list(slowdown.requests))
        known |= {attr.STEP_NUMBER: slowdown.first_step, attr.SLOWDOWN_STEPS: slowdown.steps}
        known[attr.LOST_SECONDS] = slowdown.lost / 1e9
        if slowdown.steps:
            known[attr.EXPECTED_SECONDS] = slowdown.expected / 1e9
        if slowdown.is_new_normal:
            known[attr.IS_NEW_NORMAL] = True
        if name == "device" and (reasons := self._throttling.since(slowdown.start)):
            known[attr.THROTTLE_REASONS] = reasons
        self._metrics.add(metric.SLOWDOWN_TIME, engine.labelled((attr.SLOWDOWN_CAUSE, name)), slowdown.lost / 1e9)
        self._spans.send(span.SLOWDOWN, ids.new_trace(), None, slowdown.start, slowdown.end, known)

    def _is_the_engines_too(self, engine: Engine, pause: Slowdown, has_own_cause: bool) -> bool:
        """What holds up the server and the engine together is counted once. Steps that go on share no pause."""
        return any(
            min(it.longest if has_own_cause else it.lost, min(it.end, pause.end) - max(it.start, pause.start))
            >= pause.lost / 2
            for instance, it in self._recent
            if instance == engine.instance
        )


def _threads_of(engine: Engine) -> Iterator[tuple[int, int]]:
    if engine.scheduler_pid is not None and engine.loop_thread is not None:
        yield engine.scheduler_pid, engine.loop_thread.native_id
        yield from ((pid, pid) for pid in set(engine.ranks.values()) - {engine.scheduler_pid})
