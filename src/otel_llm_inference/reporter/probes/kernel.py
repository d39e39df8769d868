"""What Linux says of a thread from outside. Elsewhere, or once the thread has gone, it says nothing."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from otel_llm_inference.state.slowdowns.evidence import Times

_CGROUPS = Path("/sys/fs/cgroup")
_TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")
_STOPPED = b"T", b"t"  # by a signal, and by a tracer
_THROTTLED = re.compile(r"^throttled_(usec|time) (\d+)", re.MULTILINE)


class Thread:
    """The reader of one thread's files in /proc."""

    def __init__(self, pid: int, native_id: int) -> None:
        self._folder = Path(f"/proc/{pid}/task/{native_id}")
        self._process = Path(f"/proc/{pid}")
        self._membership = ""
        self._quotas: dict[Path, int] = {}  # as last read
        self._throttled = 0

    def read(self) -> Times | None:
        try:
            (state, on_cpu), (_, process_on_cpu) = _stat(self._folder), _stat(self._process)
            self._add_throttled()
        except (OSError, IndexError, ValueError):
            return None
        run_queue = 0
        with suppress(OSError, IndexError):  # a kernel can be built without it
            run_queue = int((self._folder / "schedstat").read_bytes().split()[1])
        return Times(run_queue, self._throttled, on_cpu, state in _STOPPED, process_on_cpu)

    def is_stopped(self) -> bool:
        with suppress(OSError, IndexError, ValueError):
            return _stat(self._folder)[0] in _STOPPED
        return False

    def _add_throttled(self) -> None:
        with suppress(OSError):
            if (membership := (self._folder / "cgroup").read_text()) != self._membership:
                self._membership = membership
                self._quotas = {stat: _throttled(stat) for stat in _limited_cgroups(membership)}
            for stat, before in self._quotas.items():
                self._quotas[stat] = _throttled(stat)
                self._throttled += self._quotas[stat] - before


class Scheduled(NamedTuple):
    """A thread's running totals: nanoseconds on a CPU and waiting for one, and how often it was given one."""

    on_cpu: int
    waiting: int
    turns: int

    def since(self, earlier: "Scheduled") -> "Scheduled":
        return Scheduled(*(now - then for now, then in zip(self, earlier, strict=True)))


class Allowance(NamedTuple):
    """The CPUs on which any of a process's threads may run, and its tightest quota in cores, with that cgroup."""

    cpus: frozenset[int]
    quota: tuple[float, Path] | None


def threads_of(pid: int) -> dict[int, Scheduled]:
    found = {}
    for id in _thread_ids(pid):
        with suppress(OSError, TypeError):
            found[id] = Scheduled(*map(int, Path(f"/proc/{pid}/task/{id}/schedstat").read_bytes().split()))
    return found


def allowance_of(pid: int) -> Allowance | None:
    """OpenMP can bind each thread to a CPU of its own, so the main thread's affinity is not the process's.

    A thread whose CPUs include all of the main thread's was started before that one was confined, and is left out.
    """
    masks = {}
    for id in _thread_ids(pid):
        with suppress(OSError):
            masks[id] = os.sched_getaffinity(id)
    main = masks.get(pid, set())
    cpus = main.union(*(each for each in masks.values() if not each > main))
    with suppress(OSError):
        cgroups = [stat.parent for stat in _limited_cgroups(Path(f"/proc/{pid}/cgroup").read_text())]
        quotas = [(cores, each) for each in cgroups if (cores := _quota(each))]
        return Allowance(frozenset(cpus), min(quotas, default=None)) if cpus else None
    return None


def _thread_ids(pid: int) -> list[int]:
    with suppress(OSError):
        return [*map(int, os.listdir(f"/proc/{pid}/task"))]
    return []


def _quota(cgroup: Path) -> float | None:
    """In cores. No limit reads as `max` in cgroup v2, and as -1 in v1."""
    for names in ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
            return quota / period if quota > 0 else None
    return None


def _stat(folder: Path) -> tuple[bytes, int]:
    state, *fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    return state, (int(fields[10]) + int(fields[11])) * _TICK_NS


def _throttled(stat: Path) -> int:
    found = _THROTTLED.search(stat.read_text())
    return int(found[2]) * (1000 if found[1] == "usec" else 1) if found else 0


def _limited_cgroups(membership: str) -> list[Path]:
    """The `cpu.stat` of its cgroup and of those above, since a container can see its own as the root."""
    found: list[Path] = []
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in membership.splitlines()):
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                stats = (_CGROUPS / controllers / each / "cpu.stat" for each in (own, *own.parents))
                found += [stat for stat in stats if stat.exists() and _THROTTLED.search(stat.read_text())]
    return found
