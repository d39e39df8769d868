"""Losses that no gap in a journal shows: processes that cannot be heard, and the input dump's records."""

from collections.abc import Collection

from msgspec.structs import astuple

from otel_llm_inference.journal.events import DumpWorked
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.schema import metric

RENEWAL_NS = 3_000_000_000  # a journal is renewed well within this, unless its disk has no room


class UnheardProcesses:
    """The processes whose journal has been emptied. Each counts as lost, once, if it stays so or the process ends."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._since: dict[int, int | None] = {}  # by pid, and None once it is counted

    def update(self, pids: Collection[int], time: int) -> None:
        self._since = {pid: self._since.get(pid, time) for pid in pids}
        for pid, since in self._since.items():
            if since is not None and time - since >= RENEWAL_NS:
                self._since[pid] = None
                self._metrics.dropped("process_lost")

    def process_ended(self, pid: int) -> None:
        if self._since.pop(pid, None) is not None:
            self._metrics.dropped("process_lost")


class DumpCosts:
    """The input dump's own cost and losses, from each process's running totals."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._totals: dict[int, DumpWorked] = {}

    def process_ended(self, pid: int) -> None:
        self._totals.pop(pid, None)

    def worked(self, event: DumpWorked, time: int, pid: int) -> None:
        before = self._totals.get(pid, DumpWorked(0, 0, 0))
        # Two threads record them, in any order.
        self._totals[pid] = now = DumpWorked(*map(max, astuple(before), astuple(event)))
        self._metrics.add(metric.DUMP_TIME, (), (now.nanoseconds - before.nanoseconds) / 1e9)
        self._metrics.dropped("dump_queue_full", now.queue_full - before.queue_full)
        self._metrics.dropped("dump_write_failed", now.write_failed - before.write_failed)
