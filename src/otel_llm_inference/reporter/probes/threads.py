"""Gathers the evidence from which slowdowns get their causes, and hands it to the state."""

import time as clock

from otel_llm_inference.reporter.probes import kernel
from otel_llm_inference.reporter.probes.forensics import Forensics
from otel_llm_inference.reporter.probes.nvml import Throttling
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.scheduler import Thread

READ_EVERY_NS = 100_000_000
SAMPLE_NS = 300_000_000  # until a little after the next look
LONGEST_SAMPLING_NS = 5_000_000_000  # of one slowdown
GLANCES, GLANCE_SECONDS = 12, 0.0013


class ThreadProbe:
    """Reads /proc for each thread that matters, and asks for stacks while an engine is slow."""

    def __init__(self, launch: Launch, forensics: Forensics) -> None:
        self.throttling = Throttling()
        self._launch, self._forensics = launch, forensics
        self._readers: dict[Thread, kernel.Thread] = {}
        self._slow_since: dict[str, int] = {}  # by engine
        self._last_read = 0

    def read_past(self, moment: int) -> None:
        """A step is judged as it is folded, so the evidence must reach past its end by then."""
        if self._last_read < moment <= clock.monotonic_ns():
            self.read(is_due=True)

    def read(self, is_due: bool = False) -> None:
        now, diagnosis = clock.monotonic_ns(), self._launch.diagnosis
        if is_due := is_due or now - self._last_read >= READ_EVERY_NS:
            self._last_read = now
        engines = (each for each in self._launch.engines.values() if not each.has_ended or each.slowdowns.open)
        wanted = diagnosis.threads_of_interest().union(*(each.scheduler.threads() for each in engines))
        diagnosis.threads.watch_only(wanted)
        due = wanted if is_due else wanted - self._readers.keys()
        self._readers = {each: self._readers.get(each) or kernel.Thread(*each) for each in wanted}
        for thread in due:
            if (times := self._readers[thread].read()) is not None:
                diagnosis.threads.evidence[thread].add(now, times, self._forensics.collection_times(thread[0]))

    def sample_slow_engines(self, time: int) -> None:
        now, engines = clock.monotonic_ns(), self._launch.engines
        is_current = now - time <= SAMPLE_NS  # otherwise the fold has a backlog, and what it sees is over
        slow = [
            key for key, it in engines.items() if is_current and not it.has_ended and it.slowdowns.is_under_way(time)
        ]
        self._slow_since = {key: self._slow_since.get(key, now) for key in slow}
        lately = [engines[key] for key, since in self._slow_since.items() if now - since < LONGEST_SAMPLING_NS]
        for engine in lately:
            threads = self._launch.diagnosis.threads.find(engine.scheduler.threads())
            # A stack says nothing of a process that is kept off its core, and costs it what little time it has.
            self._forensics.sample_stacks({each.pid for each in threads if not each.is_held_back(now)}, SAMPLE_NS)
        self._glance({thread for engine in lately for thread in engine.scheduler.threads()}, now)
        self.throttling.ask({uuid for engine in lately for uuid in engine.scheduler.gpus.values()}, is_slow=True)
        if is_current:
            self._learn_the_usual([it for key, it in engines.items() if key not in slow and not it.has_ended])

    def _glance(self, threads: set[Thread], now: int) -> None:
        """A profiler stops a process for moments, which the ordinary readings are too far apart to catch."""
        stops = dict.fromkeys(threads & self._readers.keys(), 0)
        for _ in range(GLANCES if stops else 0):
            clock.sleep(GLANCE_SECONDS)
            for thread in stops:
                stops[thread] += self._readers[thread].is_stopped()
        for thread, count in stops.items():
            self._launch.diagnosis.threads.evidence[thread].glances.append((now, count / GLANCES))

    def _learn_the_usual(self, engines: list[Engine]) -> None:
        """Of healthy engines at work: their GPUs' clocks, and the lines at which their launches wait for the device."""
        busy = [each for each in engines if each.scheduler.has_queued_work and each.slowdowns.open is None]
        self.throttling.ask({uuid for engine in busy for uuid in engine.scheduler.gpus.values()}, is_slow=False)
        for engine in busy:
            workers = set(engine.scheduler.ranks.values())
            for thread in self._launch.diagnosis.threads.find(engine.scheduler.threads()):
                if not engine.steps.clock.launches.do_wait:  # its first steps can mislead
                    thread.wait_lines = None
                elif thread.pid in workers and thread.learn_waits(engine.steps.clock.waits):
                    self._forensics.sample_stacks({thread.pid}, SAMPLE_NS)
