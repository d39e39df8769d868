"""What the other data-parallel ranks ran with each of an engine's steps, where ranks step together."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from otel_llm_inference.journal import events
from otel_llm_inference.state.steps.passes import Pass, Passes, Share, share_of
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.tracker import MAX_IN_FLIGHT, Steps
from otel_llm_inference.state.steps.workload import Workload

MAX_SAT_OUT = 64
DUMMY_BATCH = Workload(0, 1, 1, 0, 1)
LONGEST_PROMPT = 1 << 17  # for an engine that does not give its own
MIN_WAIT_NS = 1_000_000  # a collective that all ranks reach together takes less

# The usual time of a pass with these ranks' work and the longest that would be no surprise, or none if it is not known.
Expect = Callable[[Sequence[Workload]], tuple[int, int] | None]


class SatOut(NamedTuple):
    """A pass in which a rank ran a dummy batch."""

    start: int
    end: int
    shares: Sequence[Share]


class Company(NamedTuple):
    """The other ranks' work in a step, and in the passes that the step had to wait for."""

    shares: Sequence[Share]
    sat_out: Sequence[SatOut]


class Lockstep:
    """One engine's part in the passes of its instance. An engine whose ranks are independent has none."""

    def __init__(self, rank: int, steps: Steps, expect: Expect) -> None:
        self._rank, self._steps, self._expect = rank, steps, expect
        self._passes: dict[int, tuple[Pass, list[Pass]]] = {}  # by step: its own, and the dummy batches' before it
        self._sat_out: deque[Pass] = deque(maxlen=MAX_SAT_OUT)
        self._waits: deque[tuple[Pass, int]] = deque(maxlen=MAX_IN_FLIGHT)  # long ones, and when each ended
        self._last_end = 0
        self.has_peers = False

    def synced(self, event: events.RanksSynced, passes: Passes, time: int) -> None:
        self.has_peers, step = True, self._steps.in_flight.get(event.number)
        share = share_of(self._rank, step, self._steps.scheduler.requests) if step else None
        joined = passes.join(self._rank, event, share, time)
        if step is None:
            self._sat_out.append(joined)
            return
        self._passes[step.number] = joined, [*self._sat_out]
        self._sat_out.clear()
        if len(self._passes) > MAX_IN_FLIGHT:
            del self._passes[next(iter(self._passes))]
        if time - event.entered >= MIN_WAIT_NS:
            step.collective = event.entered, time
            self._waits.append((joined, time))

    def tick(self) -> None:
        """A step that is still running is overdue only by the measure of all ranks' work."""
        for number, (own, _) in self._passes.items():
            if step := self._steps.in_flight.get(number):
                self._set_peers(step, own)

    def completed(self, step: Step, start: int, end: int) -> Company | None:
        """Give the step its peers, and put its start after the passes that the device had to finish first."""
        if (found := self._passes.pop(step.number, None)) is None:
            return None
        own, before = found
        own.end = min(own.end or end, end)
        shares = self._set_peers(step, own)
        if any(share.is_estimated and share.workload.prefill_tokens for share in shares):
            step.may_take = self._longest(shares, end - start)
        while self._waits and self._waits[0][0].entered[self._rank] < end:
            waited_in, left = self._waits.popleft()
            step.rank_waits += ((waited_in.latest_rank(self._rank, left), left - waited_in.entered[self._rank]),)
        sat_out = self._lay_out(before, end)
        if sat_out:
            if not before[-1].end:  # then the step is taken to be as quick as usual, if those passes can explain that
                expected = self._expect([step.workload, *step.peers]) or self._expect([DUMMY_BATCH])
                sat_out = _cut(sat_out, end - expected[0] if expected else max(start, own.synced))
            step.device_free = min(end, sat_out[-1].end) if sat_out else 0
            step.times = max(start, step.device_free), end
        self._last_end = end
        return Company(shares, sat_out)

    def _set_peers(self, step: Step, own: Pass) -> list[Share]:
        shares = _contenders(own.beside(self._rank, step.workload))
        step.peers = [share.workload for share in shares]
        return shares

    def _lay_out(self, passes: list[Pass], latest: int) -> list[SatOut]:
        """When the device ran each. Nobody waits for a dummy batch, so the host can be far ahead of the device."""
        found, free = [], self._last_end
        for at, each in enumerate(passes):
            start, shares = max(free, each.synced), _contenders(each.beside(self._rank, None))
            free = each.end or start + self._longest(shares, latest - start)
            # A rank that has requests reads their result before it launches the next pass but one.
            if not each.end and at + 2 < len(passes) and any(share.workload.prefill_tokens for share in shares):
                free = min(free, passes[at + 2].synced)
            if free > start:
                found.append(SatOut(start, free, shares))
        return found

    def _longest(self, shares: Sequence[Share], unknown: int) -> int:
        has_prefill = any(share.workload.prefill_tokens for share in shares)
        if (expected := self._expect([*map(self._at_worst, shares)] or [DUMMY_BATCH])) is None:
            return unknown if has_prefill else 0
        return expected[1] if has_prefill else expected[0]

    def _at_worst(self, share: Share) -> Workload:
        """A prefill on another host may be the last chunk of the longest prompt that the engine takes."""
        if not (share.is_estimated and (tokens := (work := share.workload).prefill_tokens)):
            return share.workload
        settings = self._steps.scheduler.descriptions.get("settings", {})
        limit = settings.get("max_model_len") or settings.get("context_length")
        longest = limit if isinstance(limit, int) else LONGEST_PROMPT
        return replace(work, context=work.context - tokens + longest, prefill_context=longest, pairs=tokens * longest)


def _contenders(shares: list[Share]) -> list[Share]:
    """Those that may take longest. Of plain decode batches, only the largest and the one with most context can."""
    plain = [each for each in shares if not (each.workload.prefill_tokens or each.workload.extras)]
    if len(plain) <= 2:
        return shares
    largest = max(plain, key=lambda each: (each.workload.decode_tokens, each.workload.context))
    longest = max(plain, key=lambda each: (each.workload.context, each.workload.decode_tokens))
    others = [each for each in shares if each.workload.prefill_tokens or each.workload.extras]
    return [*others, largest] if largest is longest else [*others, largest, longest]


def _cut(passes: Sequence[SatOut], until: int) -> list[SatOut]:
    return [each._replace(end=min(each.end, until)) for each in passes if each.start < until]
