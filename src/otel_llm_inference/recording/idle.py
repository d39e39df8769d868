"""Leaves out the metric exports of an idle engine, which say nothing new."""

from collections.abc import Iterator

from otel_llm_inference.recording.otlp_json import Export
from otel_llm_inference.schema import metric, registry

KEEP_EVERY = 360  # half an hour, at the default interval
MAX_RESOURCES = 64
_DELTA = 1
_TICKING = (metric.ENGINE_TIME.name, metric.LOOP_LAG.name)


class IdleExports:
    """Totals are cumulative, so the last of a quiet stretch has all that the others had."""

    def __init__(self) -> None:
        self._by_resource: dict[str, tuple[list[object], int, Export | None]] = {}

    def to_write(self, export: Export) -> list[Export]:
        if (values := _values(export)) is None:
            return [export]
        resource = repr(export["resourceMetrics"][0].get("resource"))
        before, count, held = self._by_resource.get(resource, (None, 0, None))
        if values == before and count < KEEP_EVERY:
            self._by_resource[resource] = values, count + 1, export
            return []
        if before is not None or len(self._by_resource) < MAX_RESOURCES:
            self._by_resource[resource] = values, 0, None
        return [held, export] if held and values != before else [export]

    def held(self) -> Iterator[Export]:
        while self._by_resource:
            if export := self._by_resource.popitem()[1][2]:
                yield export


def _values(export: Export) -> list[object] | None:
    """None unless it is all cumulative, and one reporter's."""
    if len(resources := export.get("resourceMetrics", ())) != 1:
        return None
    values: list[object] = []
    for scoped in resources[0].get("scopeMetrics", ()):
        if scoped.get("scope", {}).get("name") != registry.SCOPE:
            return None
        for each in scoped.get("metrics", ()):
            data = each.get("sum") or each.get("gauge") or each.get("histogram") or {}
            if data.get("aggregationTemporality") == _DELTA:
                return None
            if each.get("name") not in _TICKING:
                values += [point | {"timeUnixNano": each.get("name")} for point in data.get("dataPoints", ())]
    return values
