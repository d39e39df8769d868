"""Times a process's imports, from when it first asks for one of some packages."""

import sys
import time
from collections.abc import Collection

LOADED = time.monotonic_ns()


class _ImportClock:
    """A finder that finds nothing. It is never taken out of `sys.meta_path`, which an import may be walking."""

    def __init__(self, packages: Collection[str]) -> None:
        self._packages = packages
        self._first: int | None = None
        self._last = 0
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._first is not None:
            self._last = time.monotonic_ns()
        elif name in self._packages:
            self._first = self._last = time.monotonic_ns()

    def stop(self) -> tuple[int, int] | None:
        first, self._first, self._packages = self._first, None, ()
        return None if first is None else (first, self._last)


_clock: _ImportClock | None = None


def start(packages: Collection[str]) -> None:
    global _clock
    _clock = _clock or _ImportClock(packages)


def stop() -> tuple[int, int] | None:
    """Return the times of the first import and of the last one since. Only the first call gets them."""
    return _clock.stop() if _clock is not None else None
