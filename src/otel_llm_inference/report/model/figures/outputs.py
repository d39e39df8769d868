"""What became of the answers: speculation's drafts, answers that ran away, and those that NaNs corrupted."""

from collections.abc import Sequence
from typing import NamedTuple

from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import EngineKey, Span
from otel_llm_inference.report.model.totals import Totals
from otel_llm_inference.schema import attr, metric

MANY_RUNAWAY_TOKENS = 0.25  # of all output. From there on they are the load, and a larger engine is no fix
MIN_DRAFTS_A_DECODE = 0.25


class Drafting(NamedTuple):
    """Some speculative decoding. A count that is not known is 0."""

    drafted: int
    accepted: int
    seconds_on: float  # of requests' decoding, where the cost model could price it
    seconds_off: float  # the most that the same tokens would take with no drafts
    decodes: int = 0  # one for each decoding request of each step
    batch: float = 0  # the mean of decoding requests in a step, as those requests saw it
    requests: int = 0
    first_step: int = 0
    start: int = 0
    end: int = 0

    @property
    def acceptance(self) -> float:
        return min(1, self.accepted / (self.drafted or 1))

    @property
    def tokens_a_step(self) -> float:
        """For one request."""
        return 1 + self.accepted / (self.decodes or 1)

    @property
    def speedup(self) -> float | None:
        """An upper bound, since the drafter's own time is on both sides."""
        return self.seconds_off / self.seconds_on if self.seconds_on > 0 and self.seconds_off > 0 else None

    def then(self, later: "Drafting") -> "Drafting":
        """Both together. The requests that went on from one into the other count once."""
        new = max(0, later.requests - round(later.batch))
        return self._replace(
            drafted=self.drafted + later.drafted,
            accepted=self.accepted + later.accepted,
            seconds_on=self.seconds_on + later.seconds_on,
            seconds_off=self.seconds_off + later.seconds_off,
            decodes=(decodes := self.decodes + later.decodes),
            batch=(self.batch * self.decodes + later.batch * later.decodes) / decodes,
            requests=self.requests + new,
            end=later.end,
        )


def together(stretches: Sequence[Drafting]) -> Drafting:
    whole = stretches[0]
    for each in stretches[1:]:
        whole = whole.then(each)
    return whole


def _stretch(found: Span) -> Drafting:
    def count(key: str) -> int:
        return max(0, found.attributes.integer(key) or 0)

    def seconds(key: str) -> float:
        return max(0, found.attributes.number(key) or 0)

    return Drafting(
        count(attr.SPECULATION_DRAFTED),
        count(attr.SPECULATION_ACCEPTED),
        seconds(attr.SECONDS_WITH_DRAFTS),
        seconds(attr.SECONDS_WITHOUT_DRAFTS),
        count(attr.SPECULATION_DECODES),
        count(attr.SPECULATION_DECODES) / (count(attr.SPECULATION_STEPS) or 1),
        count(attr.SPECULATION_REQUESTS),
        count(attr.STEP_NUMBER),
        found.start,
        found.end,
    )


class Outputs:
    """The figures about a recording's answers. Counters see every request, and spans may be ahead of them."""

    def __init__(self, requests: list[Request], stretches: list[Span], output_tokens: int, totals: Totals) -> None:
        faults = totals.by(metric.FAULTY_OUTPUTS, attr.OUTPUT_FAULT)
        self.traced_runaways = [each for each in requests if each.is_runaway]
        self.traced_stops = sum(each.finish_reason == "stop" for each in requests)
        self.traced_corrupted = [each for each in requests if each.corrupted_step is not None]
        self.runaways = max(faults.get("runaway", 0), len(self.traced_runaways))
        self.corrupted = max(faults.get("corrupted", 0), len(self.traced_corrupted))
        counted = totals.by(metric.TOKENS, attr.TOKEN_TYPE).get("runaway", 0)
        self.runaway_tokens = max(0, counted, sum(each.output_tokens or 0 for each in self.traced_runaways))
        self.runaway_share = self.runaway_tokens / max(1, output_tokens, self.runaway_tokens)  # of output tokens
        self.stretches: dict[EngineKey, list[Drafting]] = {}  # in order of time
        for each in stretches:
            if (found := _stretch(each)).decodes:
                self.stretches.setdefault(each.engine, []).append(found)
        tokens = totals.by(metric.DRAFT_TOKENS, attr.DRAFT_STATE)
        seconds = totals.sums_by(metric.DECODE_TIME, attr.SPECULATION_MODE)
        metered = Drafting(
            tokens.get("drafted", 0), tokens.get("accepted", 0), seconds.get("on", 0), seconds.get("off", 0)
        )
        self.all_stretches = [each for own in self.stretches.values() for each in own] or [metered]
        self.decoding = together(self.all_stretches)
        # A scheduler may give large batches no drafts, and then speculation is not to be judged by those.
        used = [each for each in self.all_stretches if each.drafted >= MIN_DRAFTS_A_DECODE * each.decodes]
        self.drafting = together(used) if used else self.decoding
        # A stretch is sent at its end, so the counters can have more.
        self.draft_totals = metered if metered.drafted > 0 else self.decoding

    @property
    def is_mostly_runaway(self) -> bool:
        return self.runaways > 0 and self.runaway_share >= MANY_RUNAWAY_TOKENS
