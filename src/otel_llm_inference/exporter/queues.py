"""One scheduler's queues: how long they are, and since when there has been work in them."""

from collections.abc import Iterator

from otel_llm_inference.exporter.engine import Engine
from otel_llm_inference.exporter.metrics import Metrics, Reading
from otel_llm_inference.journal import events
from otel_llm_inference.schema import attr, metric


class Queues:
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine = engine
        self.latest: events.QueuesChanged | None = None
        self.has_work = self.is_resting = False
        self.has_had_work_since = 0
        metrics.observe(self._observe)

    def changed(self, fact: events.QueuesChanged, time: int) -> None:
        if not self.has_work:
            self.has_had_work_since = time
        self.latest, self.has_work, self.is_resting = fact, fact.has_work, fact.is_resting

    def _observe(self) -> Iterator[Reading]:
        if self.latest is not None and not self._engine.is_replaced:
            for state in "running", "waiting", "swapped":
                if (count := getattr(self.latest, state)) is not None:
                    yield metric.REQUEST_ACTIVE, self._engine.labelled((attr.REQUEST_STATE, state)), count
