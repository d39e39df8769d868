"""What holds an engine's waiting requests back. Schedulers do not say, so it is worked out from their limits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from otel_llm_inference.journal import events
from otel_llm_inference.state.kv_cache.cache import NOTHING, Cache
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.scheduler import Scheduler
from otel_llm_inference.state.steps.outputs import Outputs

KV_BLOCKS, BATCH_SLOTS, TOKEN_BUDGET, OTHER = "kv_blocks", "batch_slots", "token_budget", "other"
MAX_HEADS = 32  # that are tried, where the order of the queue is not known


class Admission:
    """One engine's waiting requests, in the order in which its scheduler will try them."""

    def __init__(self, scheduler: Scheduler, cache: Cache, outputs: Outputs) -> None:
        self._scheduler, self._cache, self._outputs = scheduler, cache, outputs
        self.limits: events.LimitsDescribed | None = None
        self.held: Mapping[str, str] = {}  # why the scheduler passes each over, whatever room it has
        self._new: dict[str, Request] = {}  # oldest first
        self._preempted: dict[str, Request] = {}  # the last goes first
        self._preempted_in = 0
        self._over_budget: set[str] = set()  # of the held, those that lack room in a step or in its encoder's budget
        self.parked: set[str] = set()  # their prefills stand half done until there are blocks or tokens for more

    @property
    def waiting(self) -> int:
        """Those that are not held for a reason of their own."""
        # Those that are parked or over the budget are short of room like any other.
        held = len(self.held) - len(self.parked | self._over_budget) if self.held else 0
        return max(0, len(self._new) + len(self._preempted) + len(self.parked) - held)

    def queued(self, request: Request) -> None:
        self._new[request.id] = request

    def preempted(self, request: Request, event: events.RequestPreempted) -> None:
        self._preempted[request.id] = request
        self.parked.discard(request.id)
        if event.cause == "memory":
            self._preempted_in = event.step

    def leave(self, id: str) -> None:
        self.parked.discard(id)
        if self._new.pop(id, None) is None:
            self._preempted.pop(id, None)

    def hold(self, reasons: Mapping[str, str], time: int) -> Iterator[tuple[Request, bool]]:
        """Gives each request that has been parked or unparked, and whether it is parked now."""
        before, self.held = self.held, reasons
        self._over_budget = {id for id, reason in reasons.items() if reason == TOKEN_BUDGET}
        for id in dict(before.items() ^ reasons.items()):
            if (request := self._scheduler.requests.get(id)) is None:
                continue
            if KV_BLOCKS not in (before.get(id), reasons.get(id)):
                request.hold(reasons.get(id), time)
            if reasons.get(id) in (KV_BLOCKS, TOKEN_BUDGET) and not request.is_waiting and id not in self.parked:
                self.parked.add(id)
                yield request, True
            elif id not in reasons and id in self.parked:
                self.parked.remove(id)
                yield request, False

    def heads(self) -> Iterator[Request]:
        queue = (each for part in (reversed(self._preempted.values()), self._new.values()) for each in part)
        is_in_order = self.limits is None or self.limits.is_in_order
        return islice((each for each in queue if each.id not in self.held), 1 if is_in_order else MAX_HEADS)

    def reason(self, step: int, tokens: int) -> str:
        """Why this step had no room for one more, in the order in which a scheduler looks."""
        limits, queues = self.limits, self._scheduler.queues
        if self._preempted_in == step or not self.parked <= self._over_budget:
            return KV_BLOCKS
        if limits is None or queues is None:
            return KV_BLOCKS if self._preempted else OTHER
        if queues.running >= limits.batch_slots:
            return BATCH_SLOTS
        if tokens >= limits.token_budget:
            return TOKEN_BUDGET
        if queues.lacks_blocks is not None:
            return KV_BLOCKS if queues.lacks_blocks else OTHER
        margin = limits.spare_blocks * bool(tokens) + limits.hit_blocks
        for request in self.heads():
            if limits.token_budget - tokens < self._least_chunk(request, limits):
                return TOKEN_BUDGET
            if (blocks := self.blocks_for(request)) and blocks[0] + margin > blocks[1]:
                return KV_BLOCKS
        return TOKEN_BUDGET if self._over_budget else OTHER

    def _least_chunk(self, request: Request, limits: events.LimitsDescribed) -> int:
        """The fewest tokens with which its prefill can begin."""
        if not limits.splits_prompts:
            return request.prompt_tokens or 0
        return min(self._tokens_of(request), limits.chunk_tokens)

    def _tokens_of(self, request: Request) -> int:
        return (request.prompt_tokens or 0) + self._outputs.of(request)

    def blocks_for(self, request: Request) -> tuple[int, int] | None:
        """The most that it can still need to hold its tokens, and how many are to be had."""
        if not ((pool := self._cache.pools.get("device")) and (groups := self._groups())):
            return None
        tokens, whole = self._tokens_of(request), 0
        for block_tokens, most, besides in groups:
            blocks = math.ceil(tokens / block_tokens)
            whole += min(blocks, most or blocks) + besides
        return max(0, whole - self._cache.holders.get(request.id, NOTHING)[0]), pool.free + pool.cached

    def _groups(self) -> Sequence[events.GroupNeeds]:
        """Where the scheduler does not describe them, each group is taken to keep every token."""
        if self.limits and self.limits.groups:
            return self.limits.groups
        layout = self._scheduler.descriptions.get("layout", {})
        size, count = layout.get("block_size"), layout.get("groups")
        return [(size, None, 0)] * count if isinstance(size, int) and isinstance(count, int) and size else ()
