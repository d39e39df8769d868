"""A command that reads the history shares the engine's container, where running out of memory can kill the engine."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from otel_llm_inference.report.errors import CannotReport

BYTES_A_REQUEST = 5_000  # a little more than the benchmark `history` measures
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controllers that a line of membership names: the files of the limit and the use, and the prefix in memory.stat.
_VERSIONS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def check_room_for(requests: int) -> None:
    """Half of what is free stays the engine's."""
    needed, free = requests * BYTES_A_REQUEST, min(_free(), default=None)
    if free is not None and needed > free / 2:
        raise CannotReport(
            f"Reading {requests:,} requests takes about {needed >> 20:,} MB, and this container has {free >> 20:,} MB "
            "left, which the engine may need. Choose a shorter window, or `save` this one and read it elsewhere."
        )


def _free() -> Iterator[int]:
    """Under each limit of this process's cgroup and of those above. A container can see its own as the root."""
    with suppress(OSError, ValueError):
        for _, controllers, path in (line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()):
            own = Path(path.lstrip("/"))
            for each in (own, *own.parents) if controllers in _VERSIONS else ():
                with suppress(OSError, ValueError, KeyError):  # it is not visible, or its limit is `max`
                    yield _free_in(_CGROUPS / controllers / each, *_VERSIONS[controllers])


def _free_in(cgroup: Path, limit: str, usage: str, prefix: str) -> int:
    """Cached files, such as the model's weights, count as used until the kernel needs their room."""
    stat = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    cached = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
    return max(0, int((cgroup / limit).read_text()) - int((cgroup / usage).read_text()) + cached)
