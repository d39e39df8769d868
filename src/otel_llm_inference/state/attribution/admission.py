"""What holds an engine's waiting requests back. Schedulers do not say, so it is worked out from their limits."""

import math
from collections.abc import Iterator, Mapping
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
        self.parked: set[str] = set()  # their prefills stand half done until there are blocks for more

    @property
    def waiting(self) -> int:
        """Those that are not held for a reason of their own."""
        held = len(self.held) - len(self.parked)  # those are short of room like any other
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
        for id, _ in before.items() ^ reasons.items():
            if (request := self._scheduler.requests.get(id)) is None:
                continue
            if KV_BLOCKS not in (before.get(id), reasons.get(id)):
                request.hold(reasons.get(id), time)
            elif id in reasons and not request.is_waiting:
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
        if self._preempted_in == step or self.parked:
            return KV_BLOCKS
        if limits is None or queues is None:
            return KV_BLOCKS if self._preempted else OTHER
        if queues.running >= limits.batch_slots:
            return BATCH_SLOTS
        if tokens >= limits.token_budget:
            return TOKEN_BUDGET
        if queues.lacks_blocks is not None:
            return KV_BLOCKS if queues.lacks_blocks else OTHER
        for request in self.heads():
            if not limits.splits_prompts and tokens + (request.prompt_tokens or 0) > limits.token_budget:
                return TOKEN_BUDGET
            if (blocks := self.blocks_for(request)) and blocks[0] + limits.spare_blocks * bool(tokens) > blocks[1]:
                return KV_BLOCKS
        return OTHER

    def blocks_for(self, request: Request) -> tuple[int, int] | None:
        """The most that it can still need to hold its tokens, and how many are to be had."""
        layout, pool = self._scheduler.descriptions.get("layout", {}), self._cache.pools.get("device")
        block_size, groups = layout.get("block_size"), layout.get("groups")
        if not (pool and isinstance(block_size, int) and isinstance(groups, int) and block_size):
            return None
        whole = math.ceil(((request.prompt_tokens or 0) + self._outputs.of(request)) / block_size) * groups
        return max(0, whole - self._cache.holders.get(request.id, NOTHING)[0]), pool.free + pool.cached
