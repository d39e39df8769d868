"""How the reporter asks a process's watchdog for its stacks, through two files beside the journal.

A named pipe wakes the watchdog at once, and the watchdog writes the stacks to the other file.
"""

import faulthandler
import os
import select
from contextlib import suppress
from pathlib import Path


def path_beside(journal: Path) -> Path:
    return journal.with_suffix(".bell")


def ring(journal: Path) -> None:
    with (
        suppress(OSError),
        open(os.open(path_beside(journal), os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "wb", 0) as bell,
    ):
        bell.write(b"!")


class Doorbell:
    """The watchdog's end of the pipe. Without the pipe, the watchdog answers when it next wakes."""

    def __init__(self, journal: Path) -> None:
        self._journal, self._poll = journal, select.poll()
        self._opened: tuple[int, os.stat_result] | None = None
        with suppress(OSError):
            path_beside(journal).unlink(missing_ok=True)
            os.mkfifo(path_beside(journal), 0o600)
            fd = os.open(path_beside(journal), os.O_RDWR | os.O_NONBLOCK)
            self._opened = fd, os.fstat(fd)
            self._poll.register(fd, select.POLLIN)

    def wait(self, seconds: float) -> None:
        for fd, _ in self._poll.poll(seconds * 1000):
            if self._fd() is None:
                self._poll.unregister(fd)
            else:
                with suppress(OSError):
                    os.read(fd, 4096)

    def ring(self) -> None:
        ring(self._journal)

    def close(self) -> None:
        if (fd := self._fd()) is not None:
            self._opened = None
            os.close(fd)

    def _fd(self) -> int | None:
        """The program may have closed our descriptor, and opened a file of its own under that number."""
        with suppress(OSError):
            if (opened := self._opened) and os.path.samestat(os.fstat(opened[0]), opened[1]):
                return opened[0]
        return None


def stacks_path(journal: Path) -> Path:
    return journal.with_suffix(".stacks")


def write_stacks(journal: Path) -> None:
    """faulthandler keeps the GIL throughout, so no thread can leave a frame while it is read."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with open(os.open(stacks_path(journal), flags, 0o600), "wb") as file:
        faulthandler.dump_traceback(file)
