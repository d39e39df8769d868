"""A recording: a folder of OTLP/JSON lines, one export request a line, under a size cap.

Each signal has its own numbered segments, such as `traces-000001.jsonl`. At the cap the oldest segment
goes, but never a signal's first, which holds start-up, or its newest. A gap in the numbers shows the loss.
`run.jsonl` has a mark for the beginning, and one for the end that counts what was not kept.
"""

import itertools
import json
import os
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from otel_llm_inference.recording.command import CannotRun
from otel_llm_inference.recording.idle import IdleExports
from otel_llm_inference.recording.marks import Marks
from otel_llm_inference.recording.otlp_json import Export

DEFAULT_PARENT = Path("recordings")
SEGMENTS_IN_CAP = 16
MARKS_NAME = "run.jsonl"
_MARKS_BYTES = 4096  # both fit in one disk block, so a disk that fills has room for the second


@dataclass
class Amount:
    """A count of exports and of their bytes."""

    exports: int = 0
    bytes: int = 0

    def add(self, exports: int, bytes: int) -> None:
        self.exports += exports
        self.bytes += bytes


@dataclass
class _Segment:
    """One file of a recording."""

    path: Path
    number: int
    size: Amount


class Recording:
    """A recording that is being written, with counts of what it kept and lost."""

    def __init__(self, folder: Path | None, cap: int) -> None:
        self.cap = cap
        self.kept = Amount()
        self.over_cap = Amount()
        self.unwritten = Amount()
        self.write_error: str | None = None
        self._idle = IdleExports()
        self._newest: dict[str, _Segment] = {}
        self._removable: deque[_Segment] = deque()
        self._made_folder = folder is None or not os.path.lexists(folder)
        try:
            self.folder = _new_default_folder() if folder is None else _empty_folder(folder)
            # Made now, so that of two runs given the same folder only one gets it.
            self._begin_segment("traces")
            self._marks, self._marks_file = Marks(), _Segment(self.folder / MARKS_NAME, 0, Amount())
            _write(self._marks_file, _line(self._marks.export(False, {})))
        except OSError as error:
            message = f"Cannot record in {folder or DEFAULT_PARENT}: {error.strerror}. Give --out another folder."
            raise CannotRun(message) from error

    def append(self, signal: str, export: Export) -> None:
        for each in self._idle.to_write(export):
            self._append(signal, each)

    def _append(self, signal: str, export: Export) -> None:
        line = _line(export)
        try:
            segment = self._segment_for(signal, len(line))
            if not self._make_room(len(line)):
                self.over_cap.add(1, len(line))
                return
            _write(segment, line)
        except OSError as error:  # a full disk must not take the engine with it
            self.write_error = error.strerror
            self.unwritten.add(1, len(line))
        else:
            self.kept.add(1, len(line))

    def mark_end(self, exit_code: int, is_whole: bool, refused_exports: int, absent_processes: int) -> None:
        for export in self._idle.held():
            self._append("metrics", export)
        dropped = {
            "recording_cap": self.over_cap.exports,
            "recording_unwritten": self.unwritten.exports,
            "recording_refused": refused_exports,
            "process_lost": absent_processes,
        }
        with suppress(OSError):  # then it says that it is unfinished
            _write(self._marks_file, _line(self._marks.export(is_whole, dropped, exit_code)))

    def close(self) -> None:
        """Leave nothing empty behind, so that a run that recorded nothing can be repeated as it was."""
        with suppress(OSError):
            for segment in self._newest.values():
                if not segment.size.exports:
                    segment.path.unlink()
            if not self.kept.exports:
                self._marks_file.path.unlink()
                if self._made_folder:
                    self.folder.rmdir()

    def _make_room(self, size: int) -> bool:
        size += _MARKS_BYTES
        excess = self.kept.bytes + size - self.cap
        if excess > sum(segment.size.bytes for segment in self._removable):
            return False
        while self.kept.bytes + size > self.cap:
            oldest = self._removable[0]
            oldest.path.unlink(missing_ok=True)
            self._removable.popleft()
            self.kept.add(-oldest.size.exports, -oldest.size.bytes)
            self.over_cap.add(oldest.size.exports, oldest.size.bytes)
        return True

    def _segment_for(self, signal: str, size: int) -> _Segment:
        segment = self._newest.get(signal)
        if segment is None or (segment.size.exports and segment.size.bytes + size > self.cap // SEGMENTS_IN_CAP):
            return self._begin_segment(signal)
        return segment

    def _begin_segment(self, signal: str) -> _Segment:
        previous = self._newest.get(signal)
        number = previous.number + 1 if previous else 1
        segment = _Segment(self.folder / f"{signal}-{number:06}.jsonl", number, Amount())
        segment.path.touch(0o600, exist_ok=False)
        self._newest[signal] = segment
        if previous and previous.number > 1:
            self._removable.append(previous)
        return segment


def _line(export: Export) -> bytes:
    return json.dumps(export, separators=(",", ":")).encode() + b"\n"


def _write(segment: _Segment, line: bytes) -> None:
    try:
        with open(segment.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(line)
    except OSError:
        with suppress(OSError):
            os.truncate(segment.path, segment.size.bytes)  # half a line would spoil the next one too
        raise
    segment.size.add(1, len(line))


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
