"""The input dump's own cost and losses."""

from msgspec.structs import astuple

from otel_llm_inference.journal.events import DumpWorked
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.schema import metric


class DumpCosts:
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
