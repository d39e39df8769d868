"""One engine's files. Each opens with the header and the live requests, so each can be read alone."""

import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from otel_llm_inference.dump import folder, format
from otel_llm_inference.dump.folder import Limits
from otel_llm_inference.dump.format import Record
from otel_llm_inference.dump.state import State

RETRY_SECONDS = 1.0


class Series:
    """The rotating files of one engine's dump."""

    def __init__(self, directory: Path, header: Record, limits: Limits) -> None:
        self._directory = directory
        self._header = header
        # Half, so that a new file does not push out the one before it.
        self._limits = limits._replace(file_bytes=min(limits.file_bytes, limits.total_bytes // 2))
        self._state = State()
        self._paths: deque[Path] = deque()
        self._fd: int | None = None
        self._files = self._size = self._allowance = 0
        self._last_requests: dict[str, list[str]] = {}
        self._unmarked = 0  # records lost since the last one written
        self._next_try = 0.0
        self.lost = 0
        self.trouble: str | None = None

    def write(self, record: Record) -> None:
        """A failing disk costs records but not the state, from which the dump is taken up again."""
        if time.monotonic() < self._next_try or not self._try(record):
            self._unmarked += 1
            self.lost += 1
        self._state.apply(record)

    def flush(self) -> None:
        if self._unmarked and time.monotonic() >= self._next_try:
            self._try(None)
        if self._fd is not None:
            try:
                os.fsync(self._fd)
            except OSError as error:
                self.trouble = str(error)

    def close(self) -> None:
        self._next_try = 0
        self.flush()
        self._close_file()

    def _try(self, record: Record | None) -> bool:
        try:
            text = self._text(record, restate=bool(self._unmarked)) if self._fd is not None else b""
            if self._fd is None or self._size + len(text) > self._allowance:
                self._begin_file(record)
            else:
                self._append(self._fd, text)
        except OSError as error:
            self.trouble, self._next_try = str(error), time.monotonic() + RETRY_SECONDS
            return False
        self._unmarked = 0
        if record is not None and record["type"] == "gap":
            self._last_requests = {}
        elif record is not None and "requests" in record:
            self._last_requests[record["type"]] = record["requests"]
        return True

    def _text(self, record: Record | None, restate: bool) -> bytes:
        records = [{"type": "gap", "records": self._unmarked, "cause": "write failed"}] if self._unmarked else []
        if restate:
            self._last_requests = {}
            records += self._state.restatement()
        if record is not None:
            records.append(self._shortened(record))
        return b"".join(map(format.encode, records))

    def _shortened(self, record: Record) -> Record:
        """Leave out what has not changed."""
        if "requests" not in record:
            return record
        short, live = dict(record), self._state.live
        if record["requests"] == self._last_requests.get(record["type"]):
            del short["requests"]
        if tables := record.get("blocks"):
            short["blocks"] = {id: new for id, new in tables.items() if id not in live or live[id].blocks != list(new)}
        return {name: value for name, value in short.items() if value != {}}

    def _begin_file(self, record: Record | None) -> None:
        self._close_file()
        number = self._files + 1
        text = format.encode(self._header | {"file": number}) + self._text(record, restate=True)
        # Live requests that fill a file by themselves must not cause a new file at every step.
        self._allowance, self._size = max(self._limits.file_bytes, 2 * len(text)), 0
        path = self._directory / folder.file_name(self._header["dump"], self._header["rank"], number)
        self._fd = folder.create(path, self._allowance, self._limits)
        try:
            self._append(self._fd, text)
        except OSError:
            self._close_file()
            path.unlink()
            raise
        self._files = number
        self._paths.append(path)
        while len(self._paths) > self._limits.backups + 1:
            with suppress(OSError):  # the cap, or someone else, has removed it
                self._paths.popleft().unlink()

    def _append(self, fd: int, text: bytes) -> None:
        rest = memoryview(text)
        try:
            while rest:
                rest = rest[os.write(fd, rest) :]
        except OSError:
            try:
                os.ftruncate(fd, self._size)
            except OSError:  # nothing may follow half a line
                self._close_file()
            raise
        self._size += len(text)

    def _close_file(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with suppress(OSError):
                os.close(fd)
