"""Whether SGLang has the memory to admit a request. It keeps room for the tokens that others may yet generate."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property

from otel_llm_inference.tuning.decoding import Seq
from otel_llm_inference.tuning.inputs import Job, Limits
from otel_llm_inference.tuning.pool import Content
from otel_llm_inference.tuning.radix_tree import Node, RadixTree

LONGEST_GUESS = 4096  # tokens of one output


class Req(Seq):
    """A job's state in SGLang."""

    def __init__(self, index: int, job: Job, content: Content, limits: Limits, root: Node) -> None:
        super().__init__(index, job, content, 0)
        self.node = root  # which it locks while it runs
        page = limits.block_size
        room = (limits.blocks - 1 + job.prompt_tokens // -page) * page - 1
        asked = max(job.max_tokens or room, job.output_tokens + 1) if job.stops_itself else job.output_tokens
        self.most = min(asked, room)  # output tokens
        self.is_foreseen = self.most <= job.output_tokens
        self.guess = min(self.most, LONGEST_GUESS)
        self.bound = self.most + 1 if job.ignores_eos else self.guess  # no estimate of its output is larger


class Room:
    """The memory that is left while one prefill step is put together, in tokens."""

    def __init__(
        self,
        tree: RadixTree,
        page: int,
        running: Collection[Req],
        bound: int,
        ratio: float,
        outputs: Callable[[Req], int],
    ) -> None:
        """`bound` is the running requests' sum, which settles most questions with no look at each."""
        self._tree, self._page, self._running, self._bound = tree, page, running, bound
        self._ratio, self._outputs = ratio, outputs
        self._prompts = self._guesses = 0  # of those that the step has so far

    def add(self, tokens: int, guess: int) -> None:
        self._prompts += self.paged(tokens) + self._page
        self._guesses += guess

    def paged(self, tokens: int) -> int:
        return -(-tokens // self._page) * self._page

    def has_more_than(self, tokens: int) -> bool:
        left = self._now - self._guesses - tokens
        return left > self._bound or left > sum(self._reserved)

    def at_most(self, tokens: int) -> int:
        return tokens if self.has_more_than(tokens) else int(self._now - self._guesses - sum(self._reserved))

    def admits(self, req: Req, tokens: int, admitted: Sequence[Req], unscheduled: int) -> bool:
        """`tokens` is its whole prefill, and `unscheduled` the rest of a prompt of which the step has only a part."""
        if not req.job.ignores_eos:
            return self.has_more_than(tokens + min(req.most - req.outputs, LONGEST_GUESS) + self._page)
        left, new = self._now - self.paged(tokens) - self._page - self.paged(unscheduled), [*admitted, req]
        if left > self._bound + sum([each.bound for each in new]):
            return True
        guessed = self._reserved[0] + sum([each.guess for each in new if not each.job.ignores_eos])
        return left > guessed + self._peak([*self._running, *new])

    @property
    def _now(self) -> int:
        return self._tree.free * self._page - self._prompts

    @cached_property
    def _reserved(self) -> tuple[float, int]:
        """For the running requests that may stop at any token, and for those that cannot."""
        sums, outputs = [0, 0], self._outputs
        for req in self._running:
            sums[req.job.ignores_eos] += min(req.most - outputs(req), LONGEST_GUESS)
        return sums[0] * self._ratio, sums[1]

    def _peak(self, reqs: Sequence[Req]) -> int:
        """The most that the requests of known length add to the pool, given that each frees its pages as it ends."""
        ends: list[tuple[int, int, Req]] = []
        kept: set[Node] = set()
        for req in reqs:
            if req.job.ignores_eos:
                ends.append((req.most - self._outputs(req), len(ends), req))
            else:
                _claim(req.node, kept)
        # From the last to end back to the first, so that a shared node goes to the one that frees it.
        peak = frees = 0
        for count, (left, _, req) in enumerate(sorted(ends, reverse=True), 1):
            pages = _claim(req.node, kept) - req.node.end
            frees += req.job.prompt_tokens + req.most - left + pages * self._page
            peak = max(peak, (left + 1) * count + frees)
        return peak - frees


def _claim(node: Node, claimed: set[Node]) -> int:
    """Return the pages of the path that were not claimed yet."""
    end = node.end
    while node.parent and node not in claimed:
        claimed.add(node)
        node = node.parent
    return end - node.end
