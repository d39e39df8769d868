"""A file in a launch's folder that the reporter keeps locked, and in which it notes its progress."""

import fcntl
import os
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_NAME = "reporter"
_FORMAT = struct.Struct("<6Q")


class Progress(NamedTuple):
    """What the reporter has noted in its heartbeat file."""

    pid: int = 0
    launcher: int = 0
    beats: int = 0
    until: int = 0  # events up to this time have been taken
    launcher_sent: int = 0  # the launching process has gone, and its events have been exported
    unsent: int = 0  # spans


class Heartbeat:
    """An open heartbeat file."""

    def __init__(self, fd: int) -> None:
        """The lock goes with the open file, so it can be handed to a new reporter with no moment unheld."""
        self.fd = fd

    @classmethod
    def of(cls, folder: Path) -> "Heartbeat":
        return cls(os.open(folder / _NAME, os.O_RDWR | os.O_NOFOLLOW))

    @staticmethod
    def create(folder: Path, progress: Progress | None = None) -> None:
        with open(os.open(folder / _NAME, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(_FORMAT.pack(*progress or Progress(launcher=os.getpid())))

    def restore(self, folder: Path) -> bool:
        """Put the file back if it was removed. Return False if it now belongs to another reporter."""
        try:
            return os.path.samestat(os.lstat(folder / _NAME), os.fstat(self.fd))
        except FileNotFoundError:
            # It gets its name only once it is locked, or a watchdog would start a second reporter.
            with tempfile.NamedTemporaryFile(dir=folder) as draft:
                os.write(draft.fileno(), _FORMAT.pack(*self.read()))
                Heartbeat(draft.fileno()).take()
                os.link(draft.name, folder / _NAME)
                os.dup2(draft.fileno(), self.fd, inheritable=False)
            return True

    def take(self) -> bool:
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def read(self) -> Progress:
        return Progress(*_FORMAT.unpack(os.pread(self.fd, _FORMAT.size, 0).ljust(_FORMAT.size, b"\0")))

    def note(self, **changes: int) -> None:
        """A full copy-on-write disk refuses even this write, which is no reason for a reporter to stop."""
        with suppress(OSError):
            now = self.read()
            os.pwrite(self.fd, _FORMAT.pack(*now._replace(beats=now.beats + 1, **changes)), 0)

    def is_writable(self) -> bool:
        """If it is not, a reporter that notes no progress may be well."""
        with suppress(OSError):
            return bool(os.pwrite(self.fd, b"\0", _FORMAT.size))
        return False

    def close(self) -> None:
        os.close(self.fd)
