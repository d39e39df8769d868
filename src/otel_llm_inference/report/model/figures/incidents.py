"""How often each thing went wrong: crashes, stalls, slowdowns, failed steps, compiles, preemptions and leaks."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from otel_llm_inference.report.model import compiles
from otel_llm_inference.report.model.figures.census import Census
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.model.totals import Totals
from otel_llm_inference.schema import attr, metric, span


class Count(NamedTuple):
    """A number, which is a lower bound unless it is exact."""

    value: int
    is_exact: bool


@dataclass
class Incidents:
    """The counts of a run's incidents. Spans may be left out, and metrics may be behind, so the larger count holds."""

    _requests: list[Request]
    _spans: Mapping[str, list[Span]]
    _compiles: list[Span]
    _stalls: list[Span]
    _failed_steps: list[Span]
    _longest_retention: float
    _census: Census
    _totals: Totals

    @property
    def crashes(self) -> int:
        return max(len(self._spans[span.CRASH]), round(self._totals.sum(metric.CRASHES)))

    @property
    def stalls(self) -> int:
        return max(len(self._stalls), round(self._totals.sum(metric.STALLS)))

    def failed_steps(self) -> tuple[Counter[str], bool]:
        """By error, in the engines that did not crash, and whether that counts the untraced steps too."""
        crashed = {each.engine for each in self._spans[span.CRASH]}
        crashed |= {each.engine for each in self._totals.series(metric.CRASHES) if each.value}
        traced = Counter(
            each.attributes.text(attr.ERROR_TYPE) or "" for each in self._failed_steps if each.engine not in crashed
        )
        counted: Counter[str] = Counter()
        for point in self._totals.series(metric.STEP_FAILURES):
            if point.engine not in crashed:
                counted[point.attributes.text(attr.ERROR_TYPE) or ""] += round(point.value)
        return traced | counted, bool(counted)

    @cached_property
    def slowdowns(self) -> list[Span]:
        """The traced slowdowns, without those that are also a stall."""
        return [each for each in self._spans[span.SLOWDOWN] if not self._is_stall(each)]

    def _is_stall(self, slowdown: Span) -> bool:
        half = (slowdown.attributes.number(attr.LOST_SECONDS) or 0) * 1e9 / 2
        stalls = (each for each in self._stalls if each.engine == slowdown.engine)
        return any(min(each.end, slowdown.end) - max(each.start, slowdown.start) > half for each in stalls)

    def untraced_slowdowns(self) -> dict[str, float]:
        """Seconds by cause, where there are only metrics. Only spans can leave the stalls out."""
        if self._spans[span.SLOWDOWN] or self._stalls:
            return {}
        return {
            cause: it for cause, it in self._totals.sums_by(metric.SLOWDOWN_TIME, attr.SLOWDOWN_CAUSE).items() if it
        }

    @property
    def is_blind_to_stalls(self) -> bool:
        """Both counters start at 0, but that of stalls does so only if they are looked for."""
        has_zero = bool(self._totals.series(metric.CRASHES)) and not self._totals.sum(metric.CRASHES)
        return has_zero and not self._totals.series(metric.STALLS)

    def compiles(self, stage: str) -> int:
        traced = sum(compiles.stage(each) == stage for each in self._compiles)
        return max(self._totals.by(metric.COMPILES, attr.STAGE).get(stage, 0), traced)

    def held_up_by(self, late: list[Span]) -> Count:
        """The requests that waited for these compiles."""
        named = {(each.engine, id) for each in late for id in each.attributes.texts(attr.REQUEST_IDS)}
        largest_step = max(each.requests_named for each in late)
        count = max(len(named), largest_step, sum(bool(each.compile_wait_seconds) for each in self._requests))
        has_omissions = any(each.attributes.integer(attr.REQUEST_IDS_OMITTED) for each in late)
        return Count(count, not (has_omissions and len(late) > 1 and self._census.untraced))

    @property
    def functions_at_limit(self) -> list[str]:
        """Those that run uncompiled, since they hit torch's recompile limit."""
        traced = (compiles.subject(each) for each in self._compiles if compiles.outcome(each) == "limit")
        counted = map(compiles.function_name, self._totals.by(metric.EAGER_FALLBACK, attr.FUNCTION))
        return list(dict.fromkeys([*traced, *counted]))

    @cached_property
    def _traced_preemptions(self) -> int:
        return max(len(self._spans[span.PREEMPTION]), sum(each.preemptions or 0 for each in self._requests))

    @property
    def preemptions(self) -> int:
        return max(round(self._totals.sum(metric.PREEMPTIONS)), self._traced_preemptions)

    @property
    def preempted_requests(self) -> Count:
        named = {(each.engine, each.attributes.text(attr.REQUEST_ID)) for each in self._spans[span.PREEMPTION]}
        count = max(len(named), sum(bool(each.preemptions) for each in self._requests))
        return Count(count, self._traced_preemptions == self.preemptions)

    @property
    def preemptions_by_mode(self) -> Mapping[str, int]:
        traced = (each.attributes.text(attr.PREEMPTION_MODE) or "" for each in self._spans[span.PREEMPTION])
        return self._totals.by(metric.PREEMPTIONS, attr.PREEMPTION_MODE) or Counter(traced)

    @property
    def recomputed_tokens(self) -> int:
        traced = sum(each.recomputed_tokens or 0 for each in self._requests if each.preemptions)
        return max(self._totals.by(metric.TOKENS, attr.TOKEN_TYPE).get("recomputed", 0), traced)

    @property
    def expired_leases(self) -> int:
        traced = {first.id for each in self._requests if (first := each.prefill_half or each).was_unread}
        return max(len(traced), round(self._totals.sum(metric.KV_EXPIRED_LEASES)))

    @property
    def untraced_leak_seconds(self) -> float:
        """The longest that a finished request kept its blocks, where no span tells of any."""
        return 0 if self._spans[span.KV_CACHE_RETAINED] else self._longest_retention
