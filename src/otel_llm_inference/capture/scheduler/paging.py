"""A scheduler whose batch is a list of request objects, each of which holds a number of tokens in pages with no ids.

Batches are compared by identity, so a request is read only when it joins or leaves. The extension has a twin of each
function that runs in every step.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from otel_llm_inference import native
from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import BlocksChanged, StepScheduled

MAX_IN_FLIGHT = 64  # reached only if the hook that sees results is off. paging.c has it too


class RequestReaders(NamedTuple):
    """The functions that read an engine's request objects."""

    id: Callable[[Any], str]
    tokens: Callable[[Any], int]  # that it has room for
    lengths: Callable[[Any], tuple[int, int]]  # of its prompt and its output
    is_gone: Callable[[Any], bool]


class PagingRecorder(SchedulerRecorder):
    """A recorder for a scheduler whose requests hold a number of tokens, and no block ids."""

    __slots__ = (
        "chunk",
        "grows_by_one",
        "id_of",
        "in_flight",
        "members",
        "on_host",
        "page",
        "pages_moved",
        "passed_over",
        "prefilled",
        "read",
        "requests",
        "running",
    )

    def __init__(self, engine: str, page: int, read: RequestReaders, grows_by_one: bool) -> None:
        super().__init__(engine)
        self.page, self.read, self.id_of, self.grows_by_one = page, read, read.id, grows_by_one
        self.requests: dict[str, Any] = {}
        self.running: set[str] = set()
        self.passed_over: dict[str, str] = {}  # why, until it starts or ends
        self.on_host: dict[str, int] = {}
        self.pages_moved = [0, 0]  # to the host, and back
        self.members: set[Any] = set()  # of the last step that decoded
        self.prefilled: list[Any] = []  # since then
        self.in_flight: list[tuple[set[Any], list[str]]] = []  # each step's batch, and who gets no token
        self.chunk: tuple[str, int] | None = None  # whose prefill is unfinished, and the last step that it was in
        self.describe_pages(page, grows_by_one)

    def start(self, id: str, cached_tokens: int, prompt_tokens: int, loaded_tokens: int) -> None:
        """What it has loaded is all that is known to be on the host."""
        self.running.add(id)
        self.passed_over.pop(id, None)
        self.admitted(id, cached_tokens, prompt_tokens, loaded_tokens)
        if loaded_tokens:
            self.on_host[id] = loaded_tokens // self.page
            self.unwritten.append(BlocksChanged(self.engine, on_host={id: self.on_host[id]}))

    def step(
        self, requests: Sequence[Any], prefills: Mapping[str, int], decode_tokens: int, began: int, silent: list[str]
    ) -> None:
        """`silent`: those that will get no token."""
        batch, members, id_of = self.batch, set(requests), self.id_of
        left: list[str] = []
        if decode_tokens:
            joined = [*{*map(id_of, members - self.members), *prefills} - batch]
            gone = self.members.union(self.prefilled) - members
            # A later request may have the id of one that has ended.
            left = [id for each in gone if (id := id_of(each)) in batch and self.requests.get(id) is each]
            self.members, self.prefilled = members, []
            batch.difference_update(left)
        else:
            joined = [*prefills.keys() - batch]
            if len(self.prefilled) > 2 * len(batch):  # an engine that only embeds never decodes
                self.prefilled = [*map(self.requests.__getitem__, batch)]
            self.prefilled += requests
        batch.update(joined)
        self.in_flight.append((members, silent))
        del self.in_flight[:-MAX_IN_FLIGHT]
        if not self._thread:
            self._note_thread()
        self.scheduled_steps += 1
        step = self.scheduled_steps, len(members), joined, left, sum(prefills.values()), decode_tokens, began, prefills
        self.unwritten.append(StepScheduled(self.engine, *step, is_aside=not decode_tokens))
        if prefills or not self.grows_by_one:
            tokens = dict(zip(map(id_of, requests), map(self.read.tokens, requests), strict=True))
            self.unwritten.append(BlocksChanged(self.engine, tokens=tokens))

    def pass_over(self, id: str, reason: str | None) -> None:
        if reason is None:
            self.passed_over.pop(id, None)
        else:
            self.passed_over[id] = reason

    def evicted(self, tokens: int) -> None:
        if tokens:
            self.unwritten.append(events.BlocksEvicted(self.engine, tokens // self.page))

    def host_pool(self, tokens: int, unused: int) -> None:
        """Its pages are copies, which no request owns."""
        self.pool("host", 0, (tokens - unused) // self.page, unused // self.page, 0)
        self.moved(*self.pages_moved)

    def pool_checked(self, pool: str, size: int, counted: int) -> None:
        """By the engine itself, which may end if they differ."""
        if counted != size:
            self.gauge(f"miscount {pool}", events.PoolMiscounted(self.engine, pool, size, counted - size))
            self.flush()

    def parked(self) -> dict[str, str]:
        """For a scheduler that goes on with a prefill before all else, unless it has no room."""
        id, step = self.chunk or ("", 0)
        return {id: "kv_blocks"} if step < self.scheduled_steps and id in self.running else {}

    def retract(self, id: str, computed_tokens: int, cause: str = "memory") -> None:
        held = {each: -(-self.read.tokens(self.requests[each]) // self.page) for each in self.running}
        self._free(id, computed_tokens, {})
        self.preempted(id, "recompute", computed_tokens, held, cause)

    def finish(self, id: str, reason: str, output_tokens: int, computed_tokens: int) -> None:
        self._free(id, computed_tokens, {id: 0} if self.on_host.pop(id, 0) else {})
        del self.requests[id]
        self.passed_over.pop(id, None)
        self.finished(id, reason, output_tokens, computed_tokens)

    def _free(self, id: str, computed_tokens: int, on_host: Mapping[str, int]) -> None:
        self.running.discard(id)
        for members, silent in self.in_flight:  # where steps overlap, it can be in one that has yet to complete
            if self.requests[id] in members and id not in silent:
                silent.append(id)
        if self.log is not None:  # which does not follow steps
            self.unwritten.append(BlocksChanged(self.engine, tokens={id: computed_tokens}))
        self.unwritten.append(BlocksChanged(self.engine, on_host=on_host, tokens={id: 0}))


def decode(recorder: PagingRecorder, requests: Sequence[Any], tokens: int, began: int) -> None:
    """A step with no prefill."""
    recorder.step(requests, {}, tokens, began, [])


def complete(recorder: PagingRecorder, arrived: int, output_tokens: int | None, flushes: bool) -> None:
    """With no count, each that is still in the step has got one token."""
    if recorder.in_flight:
        members, silent = recorder.in_flight.pop(0)
        tokens = len(members) - len(silent) if output_tokens is None else output_tokens
        recorder.step_completed(tokens, silent, arrived)
    if flushes:
        recorder.flush()


def report(recorder: PagingRecorder, is_resting: bool, lacks_blocks: bool, pool: tuple[int, int, int] | None) -> None:
    """Record the gauges, and flush. `pool` has the device's active, cached and free pages."""
    requests, running, read = recorder.requests, recorder.running, recorder.read
    if pool is not None:
        recorder.pool("device", *pool, 0)
    recorder.queues(len(running), len(requests) - len(running), None, is_resting, lacks_blocks)
    if not requests:
        recorder.members, recorder.prefilled = set(), []
    if recorder.is_snapshot_due(len(requests)):
        for id in [id for id, request in requests.items() if read.is_gone(request)]:  # its end was not seen
            del requests[id]
            running.discard(id)
            recorder.on_host.pop(id, None)
        tokens = {id: read.tokens(requests[id]) for id in running}
        blocks = BlocksChanged(recorder.engine, on_host=recorder.on_host, tokens=tokens)
        recorder.snapshot(requests, {id: read.lengths(requests[id]) for id in running}, blocks)
    recorder.flush()


if native.extension is not None:
    _kinds = StepScheduled, events.StepCompleted, events.PoolChanged, events.QueuesChanged
    _tags = tuple(kind.__struct_config__.tag for kind in _kinds)
    native.extension.bind_paging(PagingRecorder, _tags, (decode, complete, report))
