"""What `run` says of its own recording. It is an export like the others, so it goes wherever they are copied."""

import uuid
from collections.abc import Mapping
from typing import Any

from otel_llm_inference.capture.wall_clock import WallClock
from otel_llm_inference.recording.otlp_json import Export
from otel_llm_inference.schema import attr, metric, registry
from otel_llm_inference.version import __version__

_CUMULATIVE = 2


def _texts(values: Mapping[str, str]) -> list[dict[str, Any]]:
    return [{"key": key, "value": {"stringValue": value}} for key, value in values.items()]


class Marks:
    """The source of the metrics that say whether a recording is complete."""

    def __init__(self) -> None:
        self._resource = _texts({"service.name": "otel-llm-inference run", "service.instance.id": str(uuid.uuid4())})
        self._clock = WallClock()
        self._start = self._clock.steady()

    def export(self, has_ended: bool, dropped: Mapping[str, int], exit_code: int | None = None) -> Export:
        times = {"startTimeUnixNano": str(self._start), "timeUnixNano": str(self._clock.steady())}

        def points(key: str, values: Mapping[str, int]) -> dict[str, Any]:
            found = [{"attributes": _texts({key: label}), **times, "asInt": str(n)} for label, n in values.items()]
            return {"dataPoints": found}

        ended = points(attr.END_OF, {"recording": int(has_ended)})
        metrics = [{"name": metric.END_MARK.name, "unit": metric.END_MARK.unit, "gauge": ended}]
        if dropped:
            lost = points(attr.DROP_REASON, dropped) | {"aggregationTemporality": _CUMULATIVE, "isMonotonic": True}
            metrics.append({"name": metric.DROPPED.name, "unit": metric.DROPPED.unit, "sum": lost})
        if exit_code is not None:
            metrics.append(
                {"name": metric.EXIT_CODE.name, "gauge": {"dataPoints": [{**times, "asInt": str(exit_code)}]}}
            )
        version = {"key": registry.VERSION_KEY, "value": {"intValue": str(registry.VERSION)}}
        scope = {"name": registry.SCOPE, "version": __version__, "attributes": [version]}
        scoped = {"scope": scope, "metrics": metrics}
        return {"resourceMetrics": [{"resource": {"attributes": self._resource}, "scopeMetrics": [scoped]}]}
