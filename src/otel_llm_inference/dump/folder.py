"""The dump's folder, which several processes and launches may share under one cap."""

import fcntl
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Nothing else in the folder is counted or removed.
_OUR_NAME = re.compile(r"inputs-[0-9a-f]{12}-rank\d+-\d{6,}\.jsonl")


class Limits(NamedTuple):
    """The caps on a dump's files and on their folder."""

    file_bytes: int
    backups: int
    total_bytes: int


def file_name(dump: str, rank: int, number: int) -> str:
    return f"inputs-{dump}-rank{rank}-{number:06}.jsonl"


def create(path: Path, allowance: int, limits: Limits) -> int:
    """Open a new owner-only file that may grow to `allowance` bytes, removing the oldest files to make room."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with suppress(OSError):  # not every file system locks folders
            fcntl.flock(folder, fcntl.LOCK_EX)
        _make_room(path.parent, limits.total_bytes - allowance, limits.file_bytes)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        with suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX)
        return fd
    finally:
        os.close(folder)


def _make_room(folder: Path, max_bytes: int, file_bytes: int) -> None:
    finished: list[tuple[int, str, int]] = []
    promised = 0
    for entry in list(os.scandir(folder)):
        if _OUR_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
            with suppress(FileNotFoundError):
                status = entry.stat()
                if _is_in_use(entry.path):
                    promised += max(status.st_size, file_bytes)
                else:
                    finished.append((status.st_mtime_ns, entry.path, status.st_size))
    if promised > max_bytes:
        raise OSError("the cap on the folder's total leaves no room for another file")
    total = promised + sum(size for _, _, size in finished)
    for _, path, size in sorted(finished):
        if total <= max_bytes:
            return
        Path(path).unlink(missing_ok=True)
        total -= size


def _is_in_use(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)  # another user's file is left alone too
    return False
