"""Speculative decoding whose drafts are rejected, or that does not pay at the batch size."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from otel_llm_inference.report.analysis.finding import Finding, Severity
from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model.figures.outputs import Drafting, together
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.wording import counted, moment

MIN_DRAFTED = 500
MIN_REQUESTS = 8  # on each side of a drop, since acceptance differs much from one prompt to the next
MIN_SHARE = 0.05  # of all decoding
DROP, MIN_SLOWING = 0.5, 1.25  # what is left of the acceptance rate, and how many times the steps an answer then takes
KEPT_BATCH = 0.95
BROKEN = 0.05  # an acceptance rate
LOSING, PAYING = 0.95, 1.1  # speed-ups
_WHAT_DRAFTS_NEED = "the drafter was trained for this model, and for the adapters, languages and temperature in use"


class Drop(NamedTuple):
    """One engine's speculation until its acceptance rate fell, and for as long as that stayed low."""

    before: Drafting
    during: Drafting
    has_recovered: bool
    has_thinned: bool  # the batch was smaller throughout than just before
    latest: Drafting | None = None  # its last stretch, if it has not recovered

    @property
    def is_real(self) -> bool:
        """A batch's predictable requests end first. That the rest accept less is no drop, unless new ones do too."""
        before, during = self.before, self.during
        if self.has_thinned and during.requests < during.batch + max(MIN_REQUESTS, during.batch):
            return False
        is_enough = during.requests >= MIN_REQUESTS and min(before.drafted, during.drafted) >= MIN_DRAFTED
        return is_enough and self.slowing >= MIN_SLOWING

    @property
    def slowing(self) -> float:
        return self.before.tokens_a_step / self.during.tokens_a_step

    @property
    def lost_decodes(self) -> float:
        return self.during.decodes * (1 - 1 / self.slowing)


def _runs(stretches: Sequence[Drafting]) -> Iterator[Drop]:
    """Each run of stretches whose acceptance was far below that of all before it."""
    usual, low, last_batch, has_thinned = stretches[0], None, stretches[0].batch, True
    for each in stretches[1:]:
        if usual.requests >= MIN_REQUESTS and each.acceptance < DROP * usual.acceptance:
            has_thinned &= each.batch < KEPT_BATCH * last_batch
            low = low.then(each) if low else each
            continue
        if low:
            yield (drop := Drop(usual, low, True, has_thinned))
            usual = usual if drop.is_real else usual.then(low)
        usual, low, last_batch, has_thinned = usual.then(each), None, each.batch, True
    if low:
        yield Drop(usual, low, False, has_thinned, stretches[-1])


def _worst_drop(recorded: Recorded) -> Drop | None:
    found: list[Drop] = []
    for stretches in recorded.outputs.stretches.values():
        least = MIN_SHARE * sum(each.decodes for each in stretches)
        drafting = [each for each in stretches if each.drafted] or stretches
        found += (drop for drop in _runs(drafting) if drop.is_real and drop.during.decodes >= least)
    return max(found, key=lambda each: each.lost_decodes, default=None)


def _at_batch(drafting: Drafting) -> str:
    return f" at a batch of {drafting.batch:,.0f}" if drafting.decodes else ""


def payoff(drafting: Drafting) -> str:
    """Whether it pays, as a clause."""
    if (speedup := drafting.speedup) is None:
        return "whether speculation pays is not known, since too few steps were as small as one without drafts"
    if speedup < LOSING:
        return f"decoding would be about {1 / speedup:.1f} times as fast without speculation{_at_batch(drafting)}"
    if speedup < PAYING:
        gain = f"at most {speedup - 1:.0%}" if speedup >= 1.005 else "nothing"
        return f"speculation gains {gain}{_at_batch(drafting)}"
    return f"speculation makes decoding up to {speedup:.1f} times as fast{_at_batch(drafting)}"


def described(recorded: Recorded) -> Iterator[str]:
    """For the overview."""
    totals, drafting = recorded.outputs.draft_totals, recorded.outputs.drafting
    if totals.drafted:
        line = f"{totals.accepted:,} of {counted(totals.drafted, 'drafted token')} accepted ({totals.acceptance:.0%})"
        yield line + (f", so a step gave a request {drafting.tokens_a_step:.1f} tokens" if drafting.decodes else "")
        if drafting.decodes or drafting.speedup:
            yield "by the cost model, " * bool(drafting.speedup) + payoff(drafting)


def _turn_off(recorded: Recorded) -> str:
    return f"turn speculation off{Flags(recorded).leaving_out('speculation')}"


def _finding(
    recorded: Recorded, severity: Severity, summary: str, evidence: list[str], advice: str, part: Drafting, lost: float
) -> Finding:
    """`lost` is a share of all decoding."""
    seconds = recorded.traffic.seconds_by_part.get("decode", 0) * lost
    rejected = max(1, part.drafted - part.accepted)
    return Finding("speculation", severity, summary, evidence, advice, rejected, seconds or None, waiting=seconds)


def _dropped(recorded: Recorded, drop: Drop) -> Finding:
    before, during = drop.before, drop.during
    summary = f"Draft acceptance fell from {before.acceptance:.0%} to {during.acceptance:.0%} at about step"
    summary += f" {during.first_step:,}, so an answer took {drop.slowing:.1f} times as many steps."
    until = f"until {moment(during.end):%H:%M:%S}" if drop.has_recovered else "on"
    evidence = [
        f"From {moment(during.start):%H:%M:%S} UTC {until}, a step gave a request {during.tokens_a_step:.1f} tokens,"
        f" down from {before.tokens_a_step:.1f}. Of {during.drafted:,} drafts, {during.accepted:,} were accepted.",
        f"At the earlier rate, {payoff(before)}. At the lower one, {payoff(during)}.",
    ]
    advice = "Find what changed then, such as the weights, an adapter, the temperature or the kind of prompts."
    if not drop.has_recovered:
        advice += " If nothing did, restart the engine, since the drafter may be broken."
        # The stretch in which it fell has accepted drafts too, which make the whole look better than what came after.
        speedup = (drop.latest or during).speedup or during.speedup or 1
        advice += f" If acceptance stays this low, {_turn_off(recorded)}." * (speedup < PAYING)
    lost = drop.lost_decodes / recorded.outputs.decoding.decodes
    return _finding(recorded, "warning", summary, evidence, advice, during, lost)


def _losing_stretches(recorded: Recorded) -> list[Drafting]:
    return [each for each in recorded.outputs.all_stretches if (each.speedup or 1) < LOSING]


def _accepted(drafting: Drafting) -> str:
    line = f"{drafting.acceptance:.0%} of {counted(drafting.drafted, 'drafted token')} were accepted"
    return line + (f", so a step gave a request {drafting.tokens_a_step:.1f} tokens." if drafting.decodes else ".")


def _losing(recorded: Recorded) -> Finding | None:
    if not (stretches := _losing_stretches(recorded)):
        return None
    losing, whole = together(stretches), recorded.outputs.decoding
    lost = (losing.seconds_on - losing.seconds_off) / whole.seconds_on
    if losing.drafted < MIN_DRAFTED or lost < MIN_SHARE:
        return None
    evidence = [_accepted(losing)]
    if losing.decodes and losing.speedup:
        longer = losing.tokens_a_step / losing.speedup
        evidence.append(f"By the cost model, checking the drafts made a step {longer:.1f} times as long.")
    advice = f"At this load, {_turn_off(recorded)}."
    if is_gain := (whole.speedup or 0) >= 1:  # it wins more at other times, so to turn it off would do harm
        evidence.append(f"Over the whole recording, {payoff(whole)}.")
        advice = "Draft fewer tokens in a step, or serve such load on an engine that does not speculate."
    paying = [each for each in recorded.outputs.all_stretches if (each.speedup or 0) >= PAYING]
    smallest = min(each.batch for each in stretches)
    if smaller := [each for each in paying if each.batch < smallest]:
        evidence.append(f"At other times, {payoff(together(smaller))}.")
        if by_batch := Flags(recorded).drafts_up_to(round(max(each.batch for each in smaller))):
            advice = f"Speculate only in small batches{by_batch}."
    summary = f"Drafts cost more than they save: {payoff(losing)}."
    return _finding(recorded, "note" if is_gain else "warning", summary, evidence, advice, losing, lost)


def speculation(recorded: Recorded) -> Finding | None:
    totals, drafting = recorded.outputs.draft_totals, recorded.outputs.drafting
    if totals.drafted < MIN_DRAFTED:
        return None
    if drop := _worst_drop(recorded):
        return _dropped(recorded, drop)
    advice = f"Check that {_WHAT_DRAFTS_NEED}, or {_turn_off(recorded)}."
    if totals.acceptance < BROKEN:
        summary = f"Nearly every draft was rejected: {totals.accepted:,} of {totals.drafted:,} tokens were accepted."
        evidence = [f"At that rate, {payoff(drafting)}."] if drafting.speedup else []
        return _finding(recorded, "warning", summary, evidence, advice, totals, max(0, 1 - (drafting.speedup or 1)))
    if found := _losing(recorded):
        return found
    if (drafting.speedup or PAYING) < PAYING and drafting.drafted >= MIN_DRAFTED:
        summary = f"Drafts hardly pay: {payoff(drafting)}."
        evidence = [_accepted(drafting), "The drafter's own time is not counted, and may make that a loss."]
        return _finding(recorded, "note", summary, evidence, advice, drafting, 0)
    return None


class OfRequests:
    """What `explain` says about a request's drafts."""

    def __init__(self, recorded: Recorded) -> None:
        found = speculation(recorded)
        self._advice = found.advice if found and found.severity == "warning" else None
        self._drop = _worst_drop(recorded) if found else None
        self._times = [self._drop.during] if self._drop else _losing_stretches(recorded)
        self._is_always = not self._drop and recorded.outputs.draft_totals.acceptance < BROKEN

    def _is_hit(self, request: Request) -> bool:
        if self._drop and request.accepted_tokens >= DROP * self._drop.before.acceptance * request.drafted_tokens:
            return False
        return self._is_always or any(each.start < request.end and request.start < each.end for each in self._times)

    def sentences(self, request: Request) -> Iterator[str]:
        if request.drafted_tokens <= 0:
            return
        line = f"Of its {counted(request.drafted_tokens, 'drafted token')}, {request.accepted_tokens:,} were accepted"
        if request.output_steps > 1 and request.output_tokens:
            line += f", so a step gave it {(request.output_tokens - 1) / (request.output_steps - 1):.1f} tokens"
        yield f"{line}."
        if self._drop and self._is_hit(request):
            before, step = self._drop.before, self._drop.during.first_step
            yield f"Before acceptance fell at about step {step:,}, a step gave a request {before.tokens_a_step:.1f}."

    def advice(self, request: Request) -> str | None:
        return self._advice if request.drafted_tokens > 0 and self._is_hit(request) else None
