"""What an adapter observes of a scheduler. Nothing is worked out here: it is recorded, if it has changed."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from otel_llm_inference import launch
from otel_llm_inference.capture.scheduler.request_log import RequestLog
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import BlockPool, BlocksChanged, Event
from otel_llm_inference.launch.stack_sampler import loop_threads

FILL_NS = 2_000_000_000  # how full blocks are moves with every token, so it is measured on a clock
MAX_LIVE_IDS = 8192  # in a snapshot, which must fit in the journal however long the queue is
MAX_PRIORITY = (1 << 63) - 1  # that a journal and a span can hold


class SchedulerRecorder:
    """Events wait for `flush`, so that those of one call into the scheduler are one record."""

    __slots__ = (
        "_gaps",
        "_owes_live",
        "_starved_after",
        "_thread",
        "batch",
        "completed_steps",
        "draft_counts",
        "engine",
        "epoch",
        "gauges",
        "held",
        "live",
        "log",
        "next_fill",
        "owed_tables",
        "scheduled_steps",
        "unwritten",
    )

    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.unwritten: list[Event] = []
        self.batch: set[str] = set()
        self.draft_counts: dict[str, tuple[int, int]] = {}  # each live request's drafted and accepted tokens
        self.held: Mapping[str, str] = {}
        self._starved_after = -1
        self.gauges: dict[str, Event] = {}  # as last recorded
        self.scheduled_steps = self.completed_steps = self.next_fill = self.live = self._thread = 0
        self.epoch, self._gaps = launch.epoch(), launch.gaps()
        self._owes_live = False
        # For each table whose ids a `TableLister` has yet to list, the group and the position at which it goes on.
        self.owed_tables: dict[str, tuple[int, int]] = {}
        self.log = RequestLog(engine) if launch.settings.log_requests else None

    def flush(self, record: Callable[..., None] = launch.record) -> None:
        if recorded := self.unwritten:
            self.unwritten = []
            record(*recorded)
            if self.log is not None:
                self.log.read(recorded)

    def describe_tables(
        self, pools: Sequence[BlockPool], groups: Sequence[int | None], null: int | None = None
    ) -> None:
        self._describe(events.BlockTablesDescribed(self.engine, pools, groups, null))

    def describe_pages(self, page_tokens: int, grows_by_one: bool) -> None:
        """In place of tables, for an engine that gives each request's `tokens`."""
        self._describe(events.BlockTablesDescribed(self.engine, (), (), None, page_tokens, grows_by_one))

    def _describe(self, described: events.BlockTablesDescribed) -> None:
        launch.describe(described)
        if self.log is not None:
            self.log.read([described])

    def queued(
        self,
        request: str,
        operation: str,
        prompt_tokens: int | None,
        max_tokens: int | None,
        is_session: bool = False,
        priority: object = None,
        ignores_eos: bool = False,
        min_tokens: int = 0,
    ) -> None:
        """A priority comes from a client, and engines let any value through."""
        self.live += 1
        rank = max(-MAX_PRIORITY, min(priority, MAX_PRIORITY)) if type(priority) is int else None
        asked = prompt_tokens, max_tokens, is_session, rank, ignores_eos, min_tokens
        self.unwritten.append(events.RequestQueued(self.engine, request, operation, *asked))

    def admitted(
        self, request: str, cached_tokens: int, prompt_tokens: int | None = None, loaded_tokens: int = 0
    ) -> None:
        """For one that is not in `batch` and is in the next step. If it was running already, this is ignored."""
        step = self.scheduled_steps + 1
        self.unwritten.append(
            events.RequestAdmitted(self.engine, request, step, cached_tokens, prompt_tokens, loaded_tokens)
        )

    def describe_prefixes(self, described: events.PrefixCacheDescribed) -> bool:
        """Return whether digests are wanted."""
        if launch.settings.prefix_analysis:
            launch.describe(described)
        return launch.settings.prefix_analysis

    def hashed(
        self,
        request: str,
        first: int,
        digests: Sequence[int],
        hit_limit: int | None = None,
        matched_tokens: int | None = None,
        samples: Sequence[int] = (),
    ) -> None:
        if digests or not first:
            looked_up = hit_limit, matched_tokens, samples
            self.unwritten.append(events.BlocksHashed(self.engine, request, first, digests, *looked_up))

    def skip_to(self, number: int) -> None:
        """For a lane with no step in flight: its next has this number, and other lanes took those between."""
        self.scheduled_steps = self.completed_steps = number - 1

    def _note_thread(self) -> None:
        self._thread = threading.get_ident()
        loop_threads.add(threading.current_thread())
        self.unwritten.append(events.LoopThreadSeen(self.engine, threading.get_native_id()))

    def step_scheduled(
        self,
        batch: Collection[str],
        prefill_tokens: int,
        decode_tokens: int,
        began: int = 0,
        prefills: Mapping[str, int] | None = None,
    ) -> None:
        """Only the batch's change is written: its ids would be most of the journal."""
        if self._thread != threading.get_ident():
            self._note_thread()
        before, self.batch = self.batch, set(batch)
        joined = [*(self.batch - before)]
        left = [] if len(before) + len(joined) == len(self.batch) else [*(before - self.batch)]
        number = self.scheduled_steps = self.scheduled_steps + 1
        self.unwritten.append(
            events.StepScheduled(
                self.engine, number, len(batch), joined, left, prefill_tokens, decode_tokens, began, prefills or {}
            )
        )

    def nothing_scheduled(self) -> None:
        if self.live and self.scheduled_steps == self.completed_steps != self._starved_after:
            self._starved_after = self.scheduled_steps
            self.unwritten.append(events.NothingScheduled(self.engine))

    def hold(self, reasons: Mapping[str, str]) -> None:
        if reasons != self.held:
            self.held = reasons
            self.gauges["held"] = held = events.RequestsHeld(self.engine, reasons)
            self.unwritten.append(held)

    def step_completed(
        self, output_tokens: int, without_output: Sequence[str] = (), arrived: int = 0, awaited: int = 0
    ) -> None:
        """Steps complete in the order in which they were scheduled."""
        self.completed_steps += 1
        self.unwritten.append(
            events.StepCompleted(self.engine, self.completed_steps, output_tokens, without_output, arrived, awaited)
        )

    def preempted(
        self, request: str, mode: str, computed_tokens: int, held: Mapping[str, int] | None, cause: str = "memory"
    ) -> None:
        """`held` gives each request's device blocks just before the preemption, if they are known."""
        blocks = largest = most = None
        if held:
            largest = max(held, key=held.__getitem__)
            blocks, most = held.get(request, 0), held[largest]
        step = self.scheduled_steps + 1
        self.batch.discard(request)
        self.unwritten.append(
            events.RequestPreempted(self.engine, request, step, mode, computed_tokens, blocks, largest, most, cause)
        )
        self.flush()  # the scheduler may never return

    def finished(self, request: str, reason: str, output_tokens: int, computed_tokens: int) -> None:
        """Record its blocks first: what it still holds now counts as retained."""
        self.live -= 1
        self.batch.discard(request)
        counts = output_tokens, computed_tokens, self.draft_counts.pop(request, None)
        self.unwritten.append(events.RequestFinished(self.engine, request, reason, *counts))

    def blocks(self, change: BlocksChanged) -> None:
        if change.grown or change.tables or change.freed or change.on_host or change.sizes or change.listed:
            self.unwritten.append(change)

    def owe_tables(self, requests: Iterable[str]) -> None:
        self.owed_tables.update(dict.fromkeys(requests, (0, 0)))

    def pool(self, tier: str, active: int, cached: int, free: int, reserved: int) -> None:
        self.gauge(tier, events.PoolChanged(self.engine, tier, active, cached, free, reserved))

    def moved(self, to_host: int, to_device: int) -> None:
        self.gauge("moved", events.BlocksMoved(self.engine, to_host, to_device))

    def queues(
        self,
        running: int,
        waiting: int,
        swapped: int | None = None,
        is_resting: bool = False,
        lacks_blocks: bool | None = None,
    ) -> None:
        lengths = events.QueuesChanged(self.engine, running, waiting, swapped, is_resting, lacks_blocks)
        if lengths != self.gauges.get("queues"):
            if not (running or waiting or swapped):  # an idle engine has no next step in which to take a snapshot
                self.unwritten += [gauge for subject, gauge in self.gauges.items() if subject != "queues"]
            self.gauges["queues"] = lengths
            self.unwritten.append(lengths)

    def gauge(self, subject: str, event: Event) -> None:
        if event != self.gauges.get(subject):
            self.gauges[subject] = event
            self.unwritten.append(event)

    def fill(self, has_blocks: bool, count_empty_blocks: Callable[[], float | None]) -> None:
        if not has_blocks:
            self.next_fill = 0
        elif (now := time.monotonic_ns()) >= self.next_fill:
            self.next_fill = now + FILL_NS
            if (empty := count_empty_blocks()) is not None:
                self.unwritten.append(events.EmptySlotsMeasured(self.engine, empty))

    def is_snapshot_due(self, live: int) -> bool:
        """If more requests are alive in the journal than in the engine, a hook that sees their end is off."""
        return self.live > live or self.epoch != launch.epoch()

    def snapshot(
        self, live: Collection[str], started: Mapping[str, tuple[int | None, int]], blocks: BlocksChanged | None
    ) -> bool:
        """`started` gives prompt and output tokens. Return whether a request's end may have been missed."""
        has_missed, self._gaps = self.live > len(live) or self._gaps != launch.gaps(), launch.gaps()
        if has_missed:
            self.live, self._owes_live = len(live), True
            self.batch = {id for id in self.batch if id in live}
            self.draft_counts = {id: counts for id, counts in self.draft_counts.items() if id in live}
        names_live = self._owes_live and len(live) <= MAX_LIVE_IDS
        self._owes_live &= not names_live
        if (has_missed or names_live) and blocks is not None:
            self.owe_tables(blocks.sizes)  # the reporter starts its tables again from this snapshot
        snapshot = events.Snapshot(self.engine, list(self.batch), started, blocks, list(live) if names_live else None)
        self.unwritten += [snapshot, *self.gauges.values()]
        self.flush(launch.record_snapshot)
        self.epoch = launch.epoch()  # only now, or a large snapshot would itself make the next one due
        return has_missed
