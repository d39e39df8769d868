"""A recording's size cap, which its reporters' segments and `run`'s JSON files share."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

_NUMBERED = re.compile(r"(.+)-\d{6,}\.(sqlite|jsonl)")


def size_of(folder: Path) -> int:
    return sum(size for files in _by_writer(folder) for _, _, size in files)


def make_room(folder: Path, cap: int, adding: int) -> bool:
    """Removes the oldest files, if that makes enough room. Return whether there is enough.

    Of each launch and signal the first file stays, which has the start-up, and so does the newest, with the totals.
    """
    by_writer = _by_writer(folder)
    excess = sum(size for files in by_writer for _, _, size in files) + adding - cap
    removable = sorted(each for files in by_writer for each in files[1:-1])
    if excess > sum(size for _, _, size in removable):
        return False
    for _, path, size in removable:
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= size
    return True


def _by_writer(folder: Path) -> list[list[tuple[int, Path, int]]]:
    """The files of each launch and signal in their order, each with its time and its size."""
    found: defaultdict[str, list[tuple[int, Path, int]]] = defaultdict(list)
    for path in sorted(folder.glob("*-*")):
        if name := _NUMBERED.fullmatch(path.name):
            with suppress(FileNotFoundError):  # another writer is making room too
                status = path.stat()
                found[name[1]].append((status.st_mtime_ns, path, status.st_size))
    return [*found.values()]
