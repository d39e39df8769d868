"""A recording's folder, as `run` sees it.

Reporters write their own segments there. What reaches the receiver goes in as OTLP/JSON lines, in numbered files
such as `traces-000001.jsonl`. `run.jsonl` has a mark for the beginning, and one for the end that counts the losses.
"""

import itertools
import json
import os
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from otel_llm_inference.recording.command import CannotRun
from otel_llm_inference.recording.marks import Marks
from otel_llm_inference.recording.otlp_json import Export
from otel_llm_inference.report.errors import CannotReport
from otel_llm_inference.report.load.selection import Index
from otel_llm_inference.report.load.window import WHOLE
from otel_llm_inference.store import recording_cap
from otel_llm_inference.store.folder import SEGMENTS_IN_CAP, segments_in

DEFAULT_PARENT = Path("recordings")
MARKS_NAME = "run.jsonl"
_MARKS_BYTES = 4096  # both fit in one disk block, so a disk that fills has room for the second


@dataclass
class _Lines:
    """One file of JSON lines."""

    path: Path
    count: int = 0
    size: int = 0

    def add(self, line: bytes) -> None:
        try:
            with open(self.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(line)
        except OSError:
            with suppress(OSError):
                os.truncate(self.path, self.size)  # half a line would spoil the next one too
            raise
        self.count, self.size = self.count + 1, self.size + len(line)


class Recording:
    """A recording that is being written, with counts of the exports that it lost. A reporter's chunk counts as one."""

    def __init__(self, folder: Path | None, cap: int) -> None:
        self.cap, self.room = cap, cap - _MARKS_BYTES
        self.over_cap = 0
        self.unwritten: Counter[str] = Counter()  # by the cause
        self._files: defaultdict[str, list[_Lines]] = defaultdict(list)  # by signal
        self._made_folder = folder is None or not os.path.lexists(folder)
        try:
            self.folder = _new_default_folder() if folder is None else _empty_folder(folder)
            self._marks, self._marks_file = Marks(), _Lines(self.folder / MARKS_NAME)
            self._marks_file.path.touch(0o600, exist_ok=False)  # of two runs given the same folder, one gets it
            self._marks_file.add(_line(self._marks.export(False, {})))
        except OSError as error:
            message = f"Cannot record in {folder or DEFAULT_PARENT}: {error.strerror}. Give --out another folder."
            raise CannotRun(message) from error

    @property
    def size(self) -> int:
        """Of its telemetry."""
        with suppress(OSError):
            return recording_cap.size_of(self.folder)
        return 0

    def append(self, signal: str, export: Export) -> None:
        line = _line(export)
        try:
            if recording_cap.make_room(self.folder, self.room, len(line)):
                self._file_for(signal, len(line)).add(line)
            else:
                self.over_cap += 1
        except OSError as error:  # a full disk must not take the engine with it
            self.unwritten[error.strerror or str(error)] += 1

    def mark_end(self, exit_code: int, is_whole: bool, refused_exports: int, absent_processes: int) -> None:
        with suppress(OSError):
            self._take_stock()
        dropped = {
            "recording_cap": self.over_cap,
            "recording_unwritten": self.unwritten.total(),
            "recording_refused": refused_exports,
            "process_lost": absent_processes,
        }
        with suppress(OSError):  # then it says that it is unfinished
            self._marks_file.add(_line(self._marks.export(is_whole, dropped, exit_code)))

    def close(self) -> None:
        """Leave nothing empty behind, so that a run that recorded nothing can be repeated as it was."""
        if not self.size:
            with suppress(OSError):
                self._marks_file.path.unlink()
                if self._made_folder:
                    self.folder.rmdir()

    def _take_stock(self) -> None:
        """Counts what the cap has removed, and removes the files that a failed write left empty."""
        received = [each for files in self._files.values() for each in files]
        self.over_cap += sum(each.count for each in received if not each.path.exists())
        segments = [path for path, _, _ in segments_in(self.folder)]
        empty = {each.path for each in received if not each.count}
        empty |= {path for path in segments if not path.stat().st_size}
        with suppress(CannotReport):  # the command has a later release than ours, and the report will say so
            index = Index(segments)
            empty |= {*index.paths} - {each.path for each in index.places}
            self.over_cap += sum(each.missing for each in index.stretches(WHOLE))
        for path in empty:
            path.unlink(missing_ok=True)

    def _file_for(self, signal: str, size: int) -> _Lines:
        files = self._files[signal]
        if not files or (files[-1].count and files[-1].size + size > self.cap // SEGMENTS_IN_CAP):
            files.append(_Lines(self.folder / f"{signal}-{len(files) + 1:06}.jsonl"))
        return files[-1]


def _line(export: Export) -> bytes:
    return json.dumps(export, separators=(",", ":")).encode() + b"\n"


def _empty_folder(folder: Path) -> Path:
    if folder.exists() and not folder.is_dir():
        raise CannotRun(f"{folder} is a file. Give --out a new or empty folder.")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise CannotRun(f"{folder} is not empty, and a recording is never overwritten. Give --out a new folder.")
    return folder


def _new_default_folder() -> Path:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    now = time.strftime("%Y%m%d-%H%M%S")
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    while True:
        folder = DEFAULT_PARENT / (now + next(suffixes))
        with suppress(FileExistsError):
            folder.mkdir(0o700)
            return folder
