"""One number that OTLP cannot carry would fail the whole export, and every later one while it lasts."""

from otel_llm_inference.log import logger
from otel_llm_inference.schema.registry import Metric

_LIMIT = 2**63
_warned: set[str] = set()


def is_exportable(metric: Metric, value: float) -> bool:
    if -_LIMIT <= value < _LIMIT:  # which no NaN is
        return True
    if metric.name not in _warned:
        _warned.add(metric.name)
        logger.warning("%s has a value that does not fit in 64 bits. Such values are left out.", metric.name)
    return False
