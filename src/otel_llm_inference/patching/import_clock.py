"""Times a process's imports, from when it first asks for one of some packages."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NamedTuple

from otel_llm_inference.patching import call_stack

LOADED = time.monotonic_ns()
READ_EVERY_NS = 5_000_000
MAX_CHECKED = 200
MIN_PAUSE_NS = 200_000_000


class Imports(NamedTuple):
    """The time that a process spent on imports."""

    start: int
    end: int
    on_cpu: int | None  # nanoseconds of the thread that began them
    waiting_for_cpu: int | None
    without_bytecode: float | None  # the share of the modules that Python had to compile
    pause: int  # the longest time from one import's start to the next one's, if that was long
    pause_place: str


class _ImportClock:
    """A finder that finds nothing. It is never taken out of `sys.meta_path`, which an import may be walking."""

    def __init__(self, packages: Collection[str]) -> None:
        self._packages = packages
        self._first: int | None = None
        self._last = self._read_at = self._thread = self._modules_before = 0
        self._wall_time = 0.0
        self._last_name, self._pause = "", (0, "")
        self._before = self._after = _UNKNOWN
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._first is not None:
            before, self._last = self._last, time.monotonic_ns()
            if (pause := self._last - before) > max(MIN_PAUSE_NS, self._pause[0]):
                self._pause = pause, f"after the import of {self._last_name} began, and before {_importer()}"
            if self._last - self._read_at > READ_EVERY_NS:
                self._read_at, self._after = self._last, times_of(self._thread)
        elif name in self._packages:
            self._first = self._last = time.monotonic_ns()
            self._thread, self._modules_before, self._wall_time = (
                threading.get_native_id(),
                len(sys.modules),
                time.time(),
            )
            self._before = self._after = times_of(self._thread)
        self._last_name = name

    def stop(self) -> Imports | None:
        first, self._first, self._packages = self._first, None, ()
        if first is None:
            return None
        on_cpu, waiting = (
            None if before is None or after is None else after - before
            for before, after in zip(self._before, self._after, strict=True)
        )
        modules = list(sys.modules.values())[self._modules_before :]
        return Imports(first, self._last, on_cpu, waiting, _without_bytecode(modules, self._wall_time), *self._pause)


_UNKNOWN: tuple[int | None, int | None] = None, None


def _importer() -> str:
    """The line that asks for a module. Whatever took long ran just before it."""
    for frame, line in traceback.walk_stack(sys._getframe(2)):
        file = call_stack.short_path(frame.f_code.co_filename)
        if not call_stack.is_standard(file) and not file.startswith("wrapt/"):
            return f"{file}:{line}"
    return "the next"


def times_of(thread: int) -> tuple[int | None, int | None]:
    """On a CPU, and ready but without one. Not the whole process's, since BLAS starts threads that spin."""
    try:
        with open(f"/proc/self/task/{thread}/schedstat", "rb", buffering=0) as file:
            on_cpu, waiting = map(int, file.read(100).split()[:2])
        if on_cpu:
            return on_cpu, waiting
    except (OSError, ValueError):  # not Linux, or a sandbox
        pass
    return (time.thread_time_ns(), None) if thread == threading.get_native_id() else _UNKNOWN


def _without_bytecode(modules: list[ModuleType], since: float) -> float | None:
    """From a sample, since the disk may be what is slow. A `.pyc` that is new was written by this start."""
    specs = (vars(each).get("__spec__") for each in modules if type(each) is ModuleType)  # a lazy one would wake
    sources = [each for each in specs if type(each) is ModuleSpec and str(each.origin).endswith(".py")]
    sample = sources[:: len(sources) // MAX_CHECKED + 1]
    return sum(not _is_older(each.cached, since) for each in sample) / len(sample) if sample else None


def _is_older(path: str | None, than: float) -> bool:
    try:
        return path is not None and os.stat(path).st_mtime < than
    except OSError:
        return False


_clock: _ImportClock | None = None


def start(packages: Collection[str]) -> None:
    global _clock
    _clock = _clock or _ImportClock(packages)


def stop() -> Imports | None:
    """From the first import to the last one since. Only the first call gets them."""
    return _clock.stop() if _clock is not None else None
