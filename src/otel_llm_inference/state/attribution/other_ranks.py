"""What the prefills of other data-parallel ranks cost one engine, and those requests as culprits in its books."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from otel_llm_inference.state.attribution.blame import Blame
from otel_llm_inference.state.attribution.roster import Roster
from otel_llm_inference.state.attribution.timeline import Interval, Timeline
from otel_llm_inference.state.requests.culprit import Call, Culprit
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.slowdowns.detector import Detector
from otel_llm_inference.state.steps.lockstep import SatOut
from otel_llm_inference.state.steps.passes import Share
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.workload import Workload


class Added(NamedTuple):
    """What another rank's prefills added to a pass."""

    alone: float  # the pass's time without them: that of this rank's work, and of all ranks' decoding
    decoding: float  # its time with no rank's prefills
    culprits: dict[Culprit, float]  # each with its share, which add up to 1


class OtherRanks:
    """Books other ranks' prefills. Each gets a culprit of this engine's own, which it retires by itself."""

    def __init__(
        self, slowdowns: Detector, timeline: Timeline, roster: Roster, in_batch: Blame, in_queue: Blame
    ) -> None:
        self._slowdowns, self._timeline, self._in_batch, self._in_queue = slowdowns, timeline, in_batch, in_queue
        self._prefilling: dict[Culprit, tuple[Culprit, Request]] = {}  # by the culprit in its own rank's books
        self._roster = roster
        self._unfinished: dict[Call, Call] = {}  # of several sequences, kept between their prefills, likewise
        self._unseen: dict[int | None, Culprit] = {}  # one stands for all requests of a rank on another host

    def book(
        self, step: Step, shares: Sequence[Share], nanoseconds: int, waiting: int | None
    ) -> tuple[float, float] | None:
        """If another rank's prefill held the step up, the shares of it that all prefills added, and this rank's own.

        `waiting` is none if the requests in the queue had no room in any case.
        """
        if (added := self._added(step.workload, shares, nanoseconds)) is None:
            return None
        self._in_batch.charge(added.culprits, nanoseconds - added.alone, len(step.requests))
        if waiting is not None:
            self._in_queue.charge(added.culprits, nanoseconds - added.alone, waiting)
        return 1 - added.decoding / nanoseconds, (added.alone - added.decoding) / nanoseconds

    def book_dummy_batches(self, passes: Sequence[SatOut], requests: Collection[Request]) -> None:
        """The passes that this rank's requests, oldest first, had to wait out before their next step."""
        timeline, oldest = self._timeline, next(iter(requests), None)
        since = (oldest.sent or oldest.queued_at or 0) if oldest else 0
        for start, end, shares in passes:
            if end > max(since, timeline.end) and (added := self._added(None, shares, end - start)):
                share = 1 - added.decoding / (end - start)
                timeline.add_between_steps(max(since, start))
                waited = (end - timeline.end) * share
                self._in_batch.charge(added.culprits, waited, 0)
                self._in_queue.charge(added.culprits, waited, len(requests))
                timeline.add_step(Interval(timeline.end, end, prefill_share=share), False, False)

    def _added(self, own: Workload | None, shares: Sequence[Share], nanoseconds: int) -> Added | None:
        """For a pass that took so long. The ranks work side by side, so only the one that takes longest delays it."""
        prefilling = [share for share in shares if share.workload.prefill_tokens]
        if not prefilling or nanoseconds <= 0:
            return None
        works = [share.workload for share in prefilling] + ([own] if own and own.prefill_tokens else [])
        costs = self._costs(works)
        longest = max(range(len(prefilling)), key=costs.__getitem__)
        everyone = [share.workload for share in shares] + ([own] if own else [])
        decoding = min(nanoseconds, max(self._slowdowns.without_prefills(each) or 0 for each in everyone))
        own_cost = costs[-1] if len(works) > len(prefilling) else 0
        if own_cost >= costs[longest]:
            return None
        weights = self._culprits(prefilling[longest])
        whole = sum(weights.values())
        alone = max(decoding, nanoseconds * own_cost / costs[longest])
        return Added(alone, decoding, {culprit: weight / whole for culprit, weight in weights.items()})

    def _costs(self, works: Sequence[Workload]) -> list[int]:
        """Their usual times, or their tokens until all of those are known."""
        expected = [self._slowdowns.expect_of_ranks([each]) for each in works]
        times = [each[0] for each in expected if each is not None and each[0] > 0]
        return times if len(times) == len(works) else [each.prefill_tokens + each.decode_tokens for each in works]

    def _culprits(self, share: Share) -> dict[Culprit, float]:
        """Those whose prefills the share has, with their tokens."""
        found: dict[Culprit, float] = {}
        for request, tokens in share.prefills.values():
            if request.account is not None:
                if (own := request.account.culprit) not in self._prefilling:
                    self._prefilling[own] = Culprit(own.id, self._join(own.call)), request
                found[culprit := self._prefilling[own][0]] = tokens
                call, theirs = culprit.call, own.call
                call.rank, call.work, call.sequences = share.rank, theirs.work, theirs.sequences
                call.note_prompt(theirs.id, theirs.prompt_tokens)
        if not found:
            found[culprit := self._unseen.setdefault(share.rank, Culprit("", Call("")))] = 1
            culprit.call.rank = share.rank
        return found

    def _join(self, theirs: Call) -> Call:
        known = theirs, theirs.id, theirs.response_id, theirs.tenant.name if theirs.tenant else None
        if theirs.sequences > 1 and theirs not in self._unfinished:
            self._unfinished[theirs] = self._roster.join(*known)
        return self._roster.join(*known)

    def retire(self, time: int) -> None:
        """Those whose prefills are over. What they cost this engine's requests counts for their tenants too."""
        for own, (culprit, request) in list(self._prefilling.items()):
            if request.first_token is not None or own.has_ended:
                del self._prefilling[own]
                own.interference += culprit.interference
                self._roster.leave(culprit.call, time)
        for theirs in [each for each in self._unfinished if not each.live]:
            self._roster.leave(self._unfinished.pop(theirs), time)
