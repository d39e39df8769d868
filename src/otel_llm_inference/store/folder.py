"""A folder of segments under a cap. All launches that write there share the cap, and the oldest segments go first."""

import errno
import os
import re
import shutil
import sqlite3
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from otel_llm_inference.blackbox import location
from otel_llm_inference.settings import Settings
from otel_llm_inference.store import contents, recording_cap, segment
from otel_llm_inference.store.contents import Chunk, Preamble

SEGMENTS_IN_CAP = 16
MAX_SEGMENTS = 512  # a crash loop starts many launches, each with a small file
RESERVE_BYTES = 64 << 20  # of the disk, left for the journals, the black box and the engine
_NAME = re.compile(rf"(.+)-(\d{{6,}}){re.escape(segment.SUFFIX)}")
_SWEEP_SECONDS = 60
_SLACK_BYTES = 32 << 10  # for a new file's tables, and for pages that are partly filled


class Limits(NamedTuple):
    """How much a folder may hold."""

    bytes: int
    seconds: float = float("inf")
    keeps_start: bool = False  # as a recording does: each launch's first and newest segments stay


def of_history(settings: Settings) -> Path:
    return location.path(settings) / "history"


def segments_in(folder: Path) -> list[tuple[Path, str, int]]:
    """Each with its launch and its number."""
    found = ((each, _NAME.fullmatch(each.name)) for each in sorted(folder.iterdir()))
    return [(path, name[1], int(name[2])) for path, name in found if name]


class Folder:
    """Where one reporter's chunks go. It raises OSError or sqlite3.Error, and can be used again after either."""

    def __init__(self, path: Path, launch: str, limits: Limits) -> None:
        self.path, self._launch, self._limits = path, launch, limits
        self._writer: segment.Writer | None = None
        self._preamble: Preamble | None = None  # that the open segment has
        self._opened_at = self._swept_at = 0.0
        self._number = 0

    def add(self, chunk: Chunk, preamble: Preamble) -> None:
        try:
            adding = len(chunk.names) + len(chunk.requests) + len(chunk.incidents) + len(chunk.metrics)
            self._close_if_done(adding)
            packed = None if preamble is self._preamble else contents.pack(preamble)
            self._current(adding + len(packed or b"")).add([chunk], packed)
            self._preamble = preamble
        except sqlite3.Error:
            self.close()  # the file may be damaged, and a new one is sound
            raise

    def touch(self) -> None:
        """Shows a reader that nothing is waiting to be written."""
        if self._writer:
            with suppress(OSError):
                os.utime(self._writer.path)

    def close(self) -> None:
        if writer := self._writer:
            self._writer = self._preamble = None
            writer.close()

    def earlier_preambles(self) -> list[Preamble]:
        """Those in the launch's newest segment, which a reporter before this one wrote."""
        with suppress(OSError, contents.Damaged):
            if own := [path for path, launch, _ in segments_in(self.path) if launch == self._launch]:
                return [*segment.preambles(own[-1]).values()]
        return []

    def _close_if_done(self, adding: int) -> None:
        is_old = time.monotonic() - self._opened_at > self._limits.seconds / SEGMENTS_IN_CAP
        if self._writer and (is_old or self._is_full(self._writer.path, adding)):
            self.close()

    def _current(self, adding: int) -> segment.Writer:
        now, limits = time.monotonic(), self._limits
        if limits.keeps_start:
            self._make_room_in_recording(adding + _SLACK_BYTES)
        elif not self._writer or now - self._swept_at > _SWEEP_SECONDS or self._free() < adding:
            self._sweep(max(adding, limits.bytes // SEGMENTS_IN_CAP), adding)
            self._swept_at = now
        if not self._writer:
            own = (number for _, launch, number in segments_in(self.path) if launch == self._launch)
            self._number = max([self._number, *own]) + 1
            self._writer = segment.Writer(self.path / f"{self._launch}-{self._number:06}{segment.SUFFIX}")
            self._opened_at = now
        return self._writer

    def _is_full(self, path: Path, adding: int) -> bool:
        try:
            return path.stat().st_size + adding > self._limits.bytes // SEGMENTS_IN_CAP
        except FileNotFoundError:  # another launch, or a cleaner of temporary files, has removed it
            return True

    def _free(self) -> int:
        return shutil.disk_usage(self.path).free - RESERVE_BYTES

    def _make_room_in_recording(self, adding: int) -> None:
        if shutil.disk_usage(self.path).free < adding:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if not recording_cap.make_room(self.path, self._limits.bytes, adding):
            raise OSError(errno.EDQUOT, "The launches' first and newest files fill --max-megabytes")

    def _sweep(self, coming: int, adding: int) -> None:
        """Makes room under the cap for all that the segment may still take, and on the disk for this chunk."""
        limits, files, used = self._limits, [], 0
        for path, _, _ in segments_in(self.path):
            with suppress(FileNotFoundError):
                status = path.stat()
                if not (self._writer and path == self._writer.path):
                    used += status.st_size
                    files.append((status.st_mtime, status.st_size, path))
        lacking = adding - self._free()
        if lacking > sum(size for _, size, _ in files):  # removing what there is would only lose that too
            raise OSError(errno.ENOSPC, "The disk is full, or nearly")
        excess, oldest = max(used + coming - limits.bytes, lacking), time.time() - limits.seconds
        for at, (modified, size, path) in enumerate(sorted(files)):
            if excess <= 0 and modified >= oldest and len(files) - at < MAX_SEGMENTS:
                break
            for each in path, path.with_name(f"{path.name}-journal"):
                each.unlink(missing_ok=True)
            excess -= size
