"""Finds the running launches, and keeps the state of each up to date."""

import tempfile
from collections import Counter, deque
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from otel_llm_inference.blackbox import location, record
from otel_llm_inference.journal import events, layout
from otel_llm_inference.journal.records import Record
from otel_llm_inference.journal.tail import PassiveReader
from otel_llm_inference.settings import Settings
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.observer import Observer

SAMPLE_NS, WINDOW_NS = 250_000_000, 5_000_000_000
HOLD_BACK_NS = 20_000_000  # another process may still be writing a record of that time


class Sample(NamedTuple):
    time: int
    step_tokens: Counter[str]
    output_tokens: int
    activities: Counter[str]


class _Work(NamedTuple):
    engine: str | None
    name: str
    start: int
    pid: int


class WatchedLaunch:
    def __init__(self, folder: Path) -> None:
        self.folder, self.launch = folder, Launch(Observer())
        self.samples: dict[str, deque[Sample]] = {}
        self.open_work: dict[int, _Work] = {}
        self._readers: dict[Path, PassiveReader] = {}
        self._pids: dict[Path, int] = {}
        self._unfolded: list[Record] = []
        self._sampled = 0

    def update(self, now: int) -> None:
        paths = set(self.folder.glob(f"*{layout.SUFFIX}"))
        for path in paths:
            with suppress(OSError, ValueError):  # it has just gone, or has no header yet
                if records := self._readers.setdefault(path, PassiveReader(path)).read_new():
                    self._unfolded += records
                    self._pids[path] = records[0].pid
        self._unfolded.sort(key=attrgetter("time"))
        due = [each for each in self._unfolded if each.time <= now - HOLD_BACK_NS]
        del self._unfolded[: len(due)]
        for each in due:
            if each.time - self._sampled >= SAMPLE_NS:
                self._sample(each.time)
            if each.missing:
                self.launch.gap(each.pid, each.time)
            for event in self.launch.with_introductions(each.events):
                with suppress(KeyError, ValueError):  # its engine's introduction is missing, or it is a later release's
                    self.launch.apply(event, each.time, each.pid)
                self._follow_work(event, each.time, each.pid)
        for path in self._readers.keys() - paths:  # the reporter removes the journal of a process that has ended
            if not any(each.pid == self._pids.get(path) for each in self._unfolded):
                self._process_ended(path, now - HOLD_BACK_NS)
        self._sample(now - HOLD_BACK_NS)

    def work_of(self, engine: Engine) -> tuple[str, int] | None:
        """The innermost compile or part of start-up that is under way, and since when."""
        own = (work for work in reversed(self.open_work.values()) if work.engine in (None, engine.key))
        return next(((work.name, work.start) for work in own), None)

    def _process_ended(self, path: Path, time: int) -> None:
        del self._readers[path]
        if (pid := self._pids.pop(path, None)) is None or pid in self._pids.values():
            return
        self.launch.process_ended(pid, time)
        self.open_work = {id: work for id, work in self.open_work.items() if work.pid != pid}
        for engine in self.launch.engines.values():
            engine.has_ended |= engine.scheduler_pid == pid or not engine.pids

    def _follow_work(self, event: events.Event, time: int, pid: int) -> None:
        match event:
            case events.TaskBegan():
                self.open_work[event.span_id] = _Work(
                    event.engine, event.name.removeprefix("llm_inference."), time, pid
                )
            case events.CompileBegan():
                self.open_work[event.span_id] = _Work(event.engine, "compile", time, pid)
            case events.TaskEnded() | events.CompileEnded():
                self.open_work.pop(event.span_id, None)
            case events.EngineStopping() if event.engine in self.launch.engines:
                self.launch.engines[event.engine].has_ended = True

    def _sample(self, time: int) -> None:
        self._sampled = time
        self.launch.tick(time)
        for engine in self.launch.forget_ended(time):
            self.samples.pop(engine.key, None)
        for index in list(self.launch.indexes.vacant):  # there are no series here to go on with
            self.launch.indexes.retire(index)
        for key, engine in self.launch.engines.items():
            totals, kept = engine.totals, self.samples.setdefault(key, deque())
            kept.append(
                Sample(
                    time,
                    Counter(totals.step_tokens),
                    totals.tokens.get("output", 0),
                    Counter(totals.activity_nanoseconds),
                )
            )
            while len(kept) > 2 and time - kept[1].time >= WINDOW_NS:
                kept.popleft()


class Host:
    def __init__(self, settings: Settings, folder: Path | None) -> None:
        self.roots = (
            [folder] if folder else [*dict.fromkeys([location.of_journals(settings), Path(tempfile.gettempdir())])]
        )
        self.launches: dict[Path, WatchedLaunch] = {}

    def update(self, now: int) -> None:
        name = f"{location.LAUNCH_PREFIX}*"
        found = {
            each.resolve()  # `run` leaves a link to its folder
            for root in self.roots
            for pattern in (name, f"{name}/{name}")
            for each in (root, *root.glob(pattern))
        }
        self.launches = {
            each: self.launches.get(each) or WatchedLaunch(each) for each in sorted(found) if _is_running(each)
        }
        for each in self.launches.values():
            each.update(now)


def _is_running(folder: Path) -> bool:
    try:
        return record.is_running(folder)
    except OSError:  # it is another user's
        return False
