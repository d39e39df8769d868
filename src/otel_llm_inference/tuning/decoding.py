"""The sequences that decode. Each one's course is known when it begins, so a step costs the same for any number."""

from bisect import bisect_right
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import accumulate
from math import ceil

from otel_llm_inference.state.steps.workload import Workload
from otel_llm_inference.tuning.inputs import Job, Limits
from otel_llm_inference.tuning.pool import Content, Table

ONE = 1 << 16  # a token, in the unit of rates. Whole numbers keep sums exact


class Seq(Table):
    """A job's state in the scheduler."""

    def __init__(self, index: int, job: Job, content: Content, drafts: int) -> None:
        super().__init__(content)
        self.index, self.job = index, job
        self.rate = ceil((1 + min(job.accepted_drafts, drafts)) * ONE)  # the tokens that a decode step gives it
        self.order = 0  # of its admission, while it runs
        self.was_admitted = self.is_decoding = False
        self.is_foreseen = not job.stops_itself  # it ends at the most tokens that the scheduler knows of
        self.outputs = 0  # before its last admission,
        self.base = job.prompt_tokens  # and with its prompt, which is what its prefill covers
        self.computed = self.blocks = 0  # by that prefill
        self.since = 0  # the step that ended that prefill, or 0 before it
        self.growth: Sequence[int] = ()  # for each further block, the step that needs it
        self.last_output = 0.0  # the time of one, which `Results` keeps

    def hit(self, found: int, block_size: int) -> int:
        """The blocks that it need not compute: those that were found, or were cached before the first job came."""
        if self.job.shares_with >= 0 or self.was_admitted:
            return found
        return max(found, min(self.base - 1, self.job.shared_tokens) // block_size)

    def restart(self, outputs: int) -> None:
        """It has lost its blocks, and has to prefill its outputs too."""
        self.outputs, self.base, self.since, self.growth = outputs, self.job.prompt_tokens + outputs, 0, ()

    def gained(self, step: int) -> int:
        """Its outputs since its last admission, when that step has ended."""
        return 1 + (step - self.since) * self.rate // ONE if 0 < self.since <= step else 0

    def steps_for(self, tokens: int) -> int:
        return -(-tokens * ONE // self.rate)

    def blocks_in(self, step: int) -> int:
        return self.blocks + bisect_right(self.growth, step)


def add_chunk(work: Workload, seq: Seq, tokens: int) -> None:
    """Put the next tokens of its prefill in a step."""
    work.pairs += tokens * (seq.computed + tokens // 2)
    seq.computed += tokens
    work.prefill_tokens, work.rows, work.prefill_rows = (
        work.prefill_tokens + tokens,
        work.rows + 1,
        work.prefill_rows + 1,
    )
    work.context, work.prefill_context = work.context + seq.computed, work.prefill_context + seq.computed


class Decoding:
    """Their sums, and a calendar of the blocks that they will need and of their ends."""

    def __init__(self, limits: Limits) -> None:
        self.rows = 0
        self.width = 1 + limits.draft_tokens  # each one's tokens in a step
        self.lookahead = limits.draft_tokens * limits.looks_ahead
        self._new_blocks: list[int] = []  # by step
        self._is_dense = (
            limits.block_size == self.width == 1
        )  # each needs a block in every step, so no calendar is kept
        self._ends: list[tuple[int, int, Seq]] = []  # a heap by step and order, which keeps those preempted since
        self._block_size, self._lag = limits.block_size, int(limits.is_async)
        self._context = self._rate = 0  # the context is that of step 0

    @property
    def growth(self) -> float:
        """Of their context, in each step."""
        return self._rate / ONE

    def work(self, step: int) -> Workload:
        rows, drafts = self.rows, self.rows * (self.width - 1)
        context = (self._context + self._rate * (step - 1)) // ONE
        return Workload(0, rows + drafts, context, 0, rows, 0, 0, (("draft_tokens", drafts),) if drafts else ())

    def join(self, seq: Seq, step: int, padding: int = 0) -> None:
        """This step ends its prefill, and has so many drafts for it that cannot be accepted."""
        seq.since, seq.is_decoding = step, True
        self._count(seq, 1)
        steps = seq.steps_for(max(0, seq.job.output_tokens - seq.outputs - 1))
        heappush(self._ends, (step + steps, seq.order, seq))
        steps += self.overruns(seq, step + steps)
        seq.growth, new_blocks = self._growth(seq, steps, padding), self._new_blocks
        if self._is_dense:
            return
        if (short := step + steps + 2 - len(self._new_blocks)) > 0:
            new_blocks += [0] * short
        for each in seq.growth:
            new_blocks[each] += 1

    def overruns(self, seq: Seq, last: int) -> bool:
        """Whether it is put in another step, because the scheduler cannot tell that the one in flight is its last."""
        if not self._lag:
            return False
        return not seq.is_foreseen or seq.outputs + seq.gained(last - 1) + 1 < seq.job.output_tokens

    def leave(self, seq: Seq, step: int) -> None:
        """It needs no blocks after this step."""
        seq.is_decoding = False
        self._count(seq, -1)
        for each in () if self._is_dense else seq.growth[bisect_right(seq.growth, step) :]:
            self._new_blocks[each] -= 1

    def blocks_for(self, step: int, steps: int = 1) -> int:
        """The new blocks that they need in so many steps from this one on."""
        return self.rows * steps if self._is_dense else sum(self._new_blocks[step : step + steps])

    def ending_in(self, step: int) -> list[Seq]:
        """Those whose last output it gives. They stay only if they overrun."""
        ends, ending = self._ends, []
        while ends and ends[0][0] <= step:
            _, order, seq = heappop(ends)
            if seq.order == order:
                ending.append(seq)
                if not self.overruns(seq, step):
                    self.leave(seq, step)
        return ending

    def steps_within(self, step: int, free: int) -> int:
        """How many steps, from this one on, come before an end or before the later ones lack blocks."""
        if self._is_dense:
            return 1 + min(self._ends[0][0] - step, free // self.rows)
        later = self._new_blocks[step + 1 : self._ends[0][0] + 1]
        return 1 + (len(later) if sum(later) <= free else bisect_right([*accumulate(later)], free))

    def _count(self, seq: Seq, sign: int) -> None:
        self.rows += sign
        self._rate += sign * seq.rate
        self._context += sign * ((seq.base + 1) * ONE - seq.since * seq.rate)

    def _growth(self, seq: Seq, steps: int, padding: int) -> Sequence[int]:
        size, since, lag = self._block_size, seq.since, self._lag
        room = seq.blocks * size - seq.base - self.lookahead
        if self.width == 1:
            return range(since + room + 1, since + steps + 1, size)
        # Until a step's result is known, all its drafts are taken to be accepted.
        first, unknown = self.width + padding * lag, self.width * (1 + lag)
        growth: list[int] = []
        while True:
            step = 1 if room < first else 1 + lag + seq.steps_for(max(0, room + 1 - unknown))
            if step > steps:
                return growth
            growth.append(since + step)
            room += size
