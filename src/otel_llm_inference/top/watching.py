"""Finds the running launches, and keeps the state of each up to date."""

import tempfile
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from otel_llm_inference.blackbox import location, record
from otel_llm_inference.journal import layout
from otel_llm_inference.journal.records import Record
from otel_llm_inference.journal.tail import PassiveReader
from otel_llm_inference.settings import Settings
from otel_llm_inference.state import merging
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.observer import Observer
from otel_llm_inference.top import skimming

SAMPLE_NS, WINDOW_NS = 250_000_000, 5_000_000_000
HOLD_BACK_NS = 20_000_000  # another process may still be writing a record of that time


class Sample(NamedTuple):
    """An engine's counters at one moment. Rates are differences between two."""

    time: int
    step_tokens: Counter[str]
    output_tokens: int
    activities: Counter[str]


class _Viewer(Observer):
    """An observer for one who only reads the state."""

    wants_causes = False


class WatchedLaunch:
    """The state of one running launch, folded from journals that are only read."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.launch = folder, Launch(_Viewer())
        self.samples: dict[str, deque[Sample]] = {}
        self._readers: dict[Path, PassiveReader] = {}
        self._pids: dict[Path, int] = {}
        self._backlog = merging.Backlog()
        self._sampled_at = 0

    def update(self, now: int) -> None:
        paths, until = set(self.folder.glob(f"*{layout.SUFFIX}")), now - HOLD_BACK_NS
        read = [(path, self._read(path)) for path in paths] if self._readers else self._skim(paths, until)
        self._pids |= {path: records[0].pid for path, records in read if records}
        self._backlog.add(record for _, records in read for record in records)
        while self._backlog.records and (first := self._backlog.records[0].time) <= until:
            self._start_window(until, first)
            self._sample(first)
            for records, _ in merging.slices([self._backlog], min(until, first + SAMPLE_NS)):
                self.launch.feed(records)
        self._start_window(until, until)
        for path in self._readers.keys() - paths:  # the reporter removes the journal of a process that has ended
            if not any(each.pid == self._pids.get(path) for each in self._backlog.records):
                self._process_ended(path, until)
        self._sample(until)

    def _read(self, path: Path) -> list[Record]:
        with suppress(OSError, ValueError):  # it has just gone, or has no header yet
            return self._reader(path).read_new()
        return []

    def _skim(self, paths: Iterable[Path], until: int) -> list[tuple[Path, list[Record]]]:
        journals = {}
        for path in paths:
            with suppress(OSError, ValueError):
                journals[path] = skimming.SkimmedJournal(self._reader(path), until - WINDOW_NS - SAMPLE_NS)
        return [*zip(journals, skimming.needed([*journals.values()]), strict=True)]

    def _reader(self, path: Path) -> PassiveReader:
        return self._readers.setdefault(path, PassiveReader(path))

    def _process_ended(self, path: Path, time: int) -> None:
        del self._readers[path]
        if (pid := self._pids.pop(path, None)) is not None and pid not in self._pids.values():
            self.launch.process_ended(pid, time)

    def _start_window(self, until: int, next_sample: int) -> None:
        """A window that starts in a lull needs a sample there, or the rates would reach back to the work before it."""
        if self._sampled_at + SAMPLE_NS < until - WINDOW_NS < next_sample:
            self._sample(until - WINDOW_NS)

    def _sample(self, time: int) -> None:
        launch, self._sampled_at = self.launch, time
        launch.tick(time)
        for index in list(launch.turnover.indexes.vacant):  # there are no series here to go on with
            launch.turnover.indexes.retire(index)
        self.samples = {key: self.samples.get(key) or deque() for key in launch.engines}
        for key, kept in self.samples.items():
            totals = launch.engines[key].totals
            tokens, activities = Counter(totals.step_tokens), Counter(totals.activity_nanoseconds)
            kept.append(Sample(time, tokens, totals.tokens.get("output", 0), activities))
            while len(kept) > 2 and time - kept[1].time >= WINDOW_NS:
                kept.popleft()


class Host:
    """The running launches that can be found on this host."""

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
