"""Processes whose journal has been emptied. Until it is renewed, their silence is neither a stall nor a crash."""

from collections.abc import Collection

from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.state.engine import Engine

RENEWAL_NS = 3_000_000_000  # a journal is renewed well within this, unless its disk has no room


class UnheardProcesses:
    """Counts each as lost, once, if its journal stays empty or it ends."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._since: dict[int, int | None] = {}  # by pid, and None once it is counted

    def __contains__(self, pid: int) -> bool:
        return pid in self._since

    def update(self, pids: Collection[int], time: int) -> None:
        self._since = {pid: self._since.get(pid, time) for pid in pids}
        for pid, since in self._since.items():
            if since is not None and time - since >= RENEWAL_NS:
                self.count_as_lost(pid)

    def count_as_lost(self, pid: int) -> None:
        if self._since[pid] is not None:
            self._since[pid] = None
            self._metrics.dropped("process_lost")

    def include_part_of(self, engine: Engine) -> bool:
        return any(pid == engine.scheduler_pid or pid in engine.ranks.values() for pid in self._since)
