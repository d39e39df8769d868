"""The series of forgotten engines. They wait for a new engine to go on with them, or end once they are exported."""

from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.signals import readings
from otel_llm_inference.reporter.signals.tenants import Tenants
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.indexes import Indexes

# A steady turnover of workers needs a few. Without them it would end series, and begin new ones, all the time.
MAX_SPARE_INDEXES = 16


class EndedSeries:
    """The series that no engine has any more."""

    def __init__(self, indexes: Indexes, metrics: Metrics, tenants: Tenants) -> None:
        self._indexes = indexes
        self._metrics = metrics
        self._tenants = tenants
        self._final_in: dict[int, int] = {}  # the first revision of the metrics that has each index's last totals

    def keep_totals(self, engine: Engine) -> None:
        for reading in readings.totals_of(engine):
            self._metrics.add(*reading)
        self._metrics.revision += 1
        self._final_in[engine.index] = self._metrics.revision

    def drop_delivered(self) -> None:
        surplus = list(self._indexes.vacant)[:-MAX_SPARE_INDEXES]
        if ended := {index for index in surplus if self._metrics.is_delivered(self._final_in.get(index, 0))}:
            self._metrics.drop(ended)
            self._tenants.drop(ended)
            for index in ended:
                self._indexes.retire(index)
                self._final_in.pop(index, None)
