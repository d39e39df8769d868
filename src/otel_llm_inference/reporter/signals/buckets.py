"""One engine's bucket coverage: what warm-up prepared, against what serving has used."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from otel_llm_inference.journal import events
from otel_llm_inference.reporter.otel.metrics import Metrics, Reading
from otel_llm_inference.schema import attr, metric
from otel_llm_inference.state.engine import Engine

MAX_LABELS = 64  # for each family, and again for its misses
MAX_REMEMBERED = 10_000


@dataclass
class _Family:
    """The shapes of one kind of bucket."""

    declared: set[str] = field(default_factory=set)
    warmed: dict[str, dict[int | None, int]] = field(default_factory=dict)  # shape -> rank -> nanoseconds
    used: set[str] = field(default_factory=set)
    labelled: dict[str, set[str]] = field(default_factory=lambda: {"warmed": set(), "missed": set()})


class Coverage:
    """The bucket metrics of one engine."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine = engine
        self._metrics = metrics
        self._families: defaultdict[str, _Family] = defaultdict(_Family)

    def declared(self, event: events.BucketsDeclared) -> None:
        self._families[event.family].declared.update(event.shapes)

    def warmed(self, event: events.BucketWarmed) -> None:
        by_rank = self._families[event.family].warmed.setdefault(event.shape, {})
        by_rank[event.rank] = by_rank.get(event.rank, 0) + event.nanoseconds

    def used(self, buckets: Sequence[events.BucketUse]) -> None:
        for name, shape, _, padding_tokens in buckets:
            if shape is None:
                self._metrics.add(metric.STEPS_WITHOUT_GRAPH, self._engine.labels)
                continue
            family, labels = self._families[name], self._engine.labelled((attr.BUCKET_FAMILY, name))
            state = "warmed" if shape in family.warmed else "missed"
            if state == "warmed" or len(family.used) < MAX_REMEMBERED:
                family.used.add(shape)
            if len(family.labelled[state]) < MAX_LABELS:
                family.labelled[state].add(shape)
            label = shape if shape in family.labelled[state] else attr.OTHER
            self._metrics.add(metric.BUCKET_USES, (*labels, (attr.BUCKET_STATE, state), (attr.BUCKET_SHAPE, label)))
            self._metrics.add(metric.PADDING_TOKENS, labels, padding_tokens)

    def readings(self) -> Iterator[Reading]:
        for name, family in self._families.items():
            labels = self._engine.labelled((attr.BUCKET_FAMILY, name))
            # Ranks warm up side by side, so the slowest is what start-up paid.
            unused = {shape: max(times.values()) for shape, times in family.warmed.items() if shape not in family.used}
            counts = {
                "declared": len(family.declared),
                "warmed": len(family.warmed),
                "used": len(family.warmed) - len(unused),
                "unused": len(unused),
                "missed": len(family.used - family.warmed.keys()),
            }
            for state, count in counts.items():
                yield metric.BUCKETS, (*labels, (attr.BUCKET_STATE, state)), count
            dearest = sorted(unused, key=unused.__getitem__, reverse=True)
            costs = {shape: unused[shape] for shape in dearest[:MAX_LABELS]}
            costs[attr.OTHER] = sum(unused[shape] for shape in dearest[MAX_LABELS:])
            for shape, nanoseconds in costs.items():
                yield metric.BUCKET_UNUSED_TIME, (*labels, (attr.BUCKET_SHAPE, shape)), nanoseconds / 1e9
