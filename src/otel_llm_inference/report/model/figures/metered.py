"""The figures that only metrics have."""

from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

from otel_llm_inference.report.model.telemetry import EngineKey
from otel_llm_inference.report.model.totals import Totals
from otel_llm_inference.schema import attr, metric
from otel_llm_inference.schema.registry import Metric

_LOSSES_OF_SPANS = "queue_full", "export_failed"


class UnusedBucket(NamedTuple):
    """A shape that was warmed up and never run, and the start-up time that it took."""

    family: str | None
    shape: str | None
    seconds: float


class ReachedGap(NamedTuple):
    """A gap in warm-up, and how many steps fell in it or came near it."""

    beyond: int
    near: int
    words: str
    family: str

    @property
    def dimension(self) -> str:
        return self.words.rpartition(" ")[2].partition("=")[0]


class Metered:
    """The metrics that have no counterpart in spans, each under the name of what it measures."""

    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self.has_requests = bool(totals.series(metric.REQUEST_DURATION))
        self.has_compiles = bool(totals.series(metric.COMPILES))
        self.unseen_front_ends = sorted(
            {each.attributes.text(attr.FRONT_END) or "" for each in totals.series(metric.UNSEEN_FRONT_END)}
        )
        self.has_server = bool(totals.series(metric.LOOP_LAG) or self.unseen_front_ends)
        self.has_miss_causes = bool(totals.series(metric.KV_MISSES))
        self.has_roles = bool(totals.series(metric.ENGINE_ROLE))
        self.exit_codes = [round(each.value) for each in totals.series(metric.EXIT_CODE)]
        self.tokens_by_type = totals.by(metric.TOKENS, attr.TOKEN_TYPE)
        self.tokens_by_phase = totals.by(metric.STEP_TOKENS, attr.PHASE)
        self.computed_tokens = totals.sum(metric.STEP_TOKENS)
        self.padding_tokens = round(totals.sum(metric.PADDING_TOKENS))
        self.mean_batch_size = self._mean(metric.STEP_REQUESTS)
        self.mean_step_seconds = self._mean(metric.STEP_DURATION)
        self.seconds_in_steps = totals.sum(metric.STEP_DURATION)
        self.engine_seconds = totals.sums_by(metric.ENGINE_TIME, attr.ACTIVITY)
        self.server_seconds = totals.sums_by(metric.SERVER_TIME, attr.SERVER_ACTIVITY)
        self.max_loop_lag = max((each.highest for each in totals.series(metric.LOOP_LAG)), default=0)
        self.dropped = totals.by(metric.DROPPED, attr.DROP_REASON)

    def _mean(self, histogram: Metric) -> float | None:
        return self._totals.sum(histogram) / count if (count := self._totals.samples(histogram)) else None

    def reserved_blocks(self, engine: EngineKey) -> int:
        for point in self._totals.series(metric.KV_USAGE):
            text = point.attributes.text
            if (point.engine, text(attr.TIER), text(attr.KV_STATE)) == (
                engine,
                "device",
                "reserved",
            ) and point.value > 0:
                return round(point.value)
        return 0

    def roles(self, engine: EngineKey) -> list[str]:
        points = (each for each in self._totals.series(metric.ENGINE_ROLE) if each.engine == engine)
        return sorted(each.attributes.text(attr.ENGINE_ROLE) or "" for each in points)

    @property
    def seconds_without_cpu(self) -> float:
        lost = self._totals.sums_by(metric.SLOWDOWN_TIME, attr.SLOWDOWN_CAUSE)
        return lost.get("cpu_contention", 0) + lost.get("cpu_throttled", 0)

    @property
    def buckets_by_state(self) -> Counter[str | None]:
        counts: Counter[str | None] = Counter()
        for point in self._totals.at_the_end(metric.BUCKETS):
            counts[point.attributes.text(attr.BUCKET_STATE)] += round(point.value)
        return counts

    @property
    def unused_buckets(self) -> list[UnusedBucket]:
        """The costliest first."""
        return [
            UnusedBucket(each.attributes.text(attr.BUCKET_FAMILY), each.attributes.text(attr.BUCKET_SHAPE), each.value)
            for each in sorted(self._totals.at_the_end(metric.BUCKET_UNUSED_TIME), key=lambda each: -each.value)
        ]

    @property
    def reached_gaps(self) -> list[ReachedGap]:
        """The one that most steps fell in first."""
        steps: defaultdict[tuple[str, str], Counter[str | None]] = defaultdict(Counter)
        for point in self._totals.series(metric.GAP_STEPS):
            text = point.attributes.text
            steps[text(attr.GAP) or "", text(attr.BUCKET_FAMILY) or ""][text(attr.GAP_REACH)] += round(point.value)
        found = (ReachedGap(counts["beyond"], counts["near"], *gap) for gap, counts in steps.items() if counts.total())
        return sorted(found, reverse=True)

    @property
    def end_marks(self) -> list[tuple[str | None, bool]]:
        """For each reporter and recording: which of the two it is, and whether it ended."""
        return [(each.attributes.text(attr.END_OF), bool(each.value)) for each in self._totals.series(metric.END_MARK)]

    @property
    def broken_hooks(self) -> dict[str | None, str | None]:
        """The last state of each hook that was not active."""
        return {
            point.attributes.text(attr.HOOK_NAME): state
            for point in sorted(self._totals.series(metric.HOOK_STATUS), key=lambda point: point.time)
            if point.value and (state := point.attributes.text(attr.HOOK_STATE)) != "active"
        }

    @property
    def missing_exports(self) -> int:
        return self._totals.missing_exports()

    @cached_property
    def spans_sent(self) -> int:
        """By the reporters that have ended. The others may have spans on the way."""
        ended = {each.launch for each in self._totals.series(metric.END_MARK) if each.value}
        queued = sum(each.value for each in self._totals.series(metric.SPANS) if each.launch in ended)
        return round(queued) - sum(self.dropped.get(reason, 0) for reason in _LOSSES_OF_SPANS)
