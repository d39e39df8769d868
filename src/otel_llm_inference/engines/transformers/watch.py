"""What is recorded of a continuous-batching loop: its steps, and each request's way through them."""

import math
from collections import deque
from typing import Any

from otel_llm_inference.capture.scheduler import digests, samples
from otel_llm_inference.engines.transformers.batch import Batch, output_tokens, prompt_tokens
from otel_llm_inference.engines.transformers.session import Session
from otel_llm_inference.engines.transformers.tables import Tables
from otel_llm_inference.journal.events import PrefixCacheDescribed, PrefixCacheReset, RequestAnswered
from otel_llm_inference.patching.guard import guard

# The cache's classes change more than the rest, so its figures may fail alone.
cache_guard = guard("transformers.batching.kv_cache")
_prefix_guard = guard("transformers.batching.prefixes")


def _finish_reason(state: Any) -> str:
    if state.status.name != "FINISHED":
        return "abort"
    return "stop" if state._eos_token_ids.intersection(state.generated_tokens[-1:]) else "length"


class Watch:
    """The requests and steps of one loop, as last recorded."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.lane = session.lane
        self.recorder = self.lane.recorder
        self.processor: Any = None
        self.tables: Tables | None = None
        self.block_tokens: int | None = None  # if digests are wanted
        self.live: dict[str, Any] = {}
        self.has_odd_ids = False  # a program may give ids that are not strings
        self.prefilling: set[str] = set()
        self.unstarted: set[str] = set()  # in no batch yet, though a prefix hit may have moved their positions
        self.coming_back: set[str] = set()  # preempted, and about to be queued again
        self.maybe_finished: dict[str, str | None] = {}  # with the error's type, if it failed
        self.in_flight: deque[Batch] = deque()
        self.began = self.awaited = self.arrived = 0  # the last scheduling, wait for the device, and result

    def adopt(self, processor: Any) -> None:
        self.processor = processor
        self.tables = cache_guard.run(Tables, processor, self.lane)
        self.block_tokens = _prefix_guard.run(self._describe_prefixes, processor.cache)

    def _describe_prefixes(self, cache: Any) -> int | None:
        sizes = [each.tokens_per_page for each in cache.cache_allocators.values()]
        if not cache.use_prefix_sharing or not self.recorder.describe_prefixes(
            PrefixCacheDescribed(self.recorder.engine, math.lcm(*sizes), "all" if len(sizes) == 1 else None)
        ):
            return None
        self.recorder.unwritten.append(PrefixCacheReset(self.lane.key))  # an earlier manager's cache has gone
        return math.lcm(*sizes)

    def _record_hashes(self, id: str, state: Any, is_output: bool) -> None:
        if size := self.block_tokens:
            prompt = prompt_tokens(state)
            tokens = state.initial_tokens + state.generated_tokens if is_output else state.initial_tokens[:prompt]
            if (first := prompt // size * is_output) < len(tokens) // size or not is_output:
                sampled = () if is_output else samples.of_prompt(tokens)
                self.recorder.hashed(id, first, digests.of_tokens(tokens, size, first), samples=sampled)

    def queue(self, state: Any) -> None:
        id = str(state.request_id)
        self.has_odd_ids |= id is not state.request_id
        if id in self.coming_back:
            self.coming_back.remove(id)
        else:
            self.session.taken(id)
            self.recorder.queued(id, "text_completion", prompt_tokens(state), state.max_new_tokens)
        self.live[id] = state
        if not state.is_cpu_offloaded:
            self.prefilling.add(id)
            self.unstarted.add(id)

    def schedule(self, batch: Batch) -> None:
        recorder, members, prefills = self.recorder, {*batch.requests}, {}
        if unusual := (members - recorder.batch) | (members & self.prefilling):
            batch.doubt(unusual)
        for id, entry in batch.in_doubt.items():
            if id not in recorder.batch:
                self._admit(id, entry)
            if id in self.prefilling:
                prefills[id] = entry.query_length
                if entry.has_new_token:
                    self.prefilling.remove(id)
        self.in_flight.append(batch)
        prefill_tokens = sum(prefills.values())
        recorder.step_scheduled(members, prefill_tokens, batch.tokens - prefill_tokens, self.began, prefills)

    def _admit(self, id: str, entry: Any) -> None:
        self.unstarted.discard(id)
        _prefix_guard.run(self._record_hashes, id, entry.state, False)
        self.recorder.admitted(id, entry.state.position_offset - entry.query_length, prompt_tokens(entry.state))
        if self.tables is not None:
            self.tables.left_host(id, is_restored=True)

    def may_leave(self, id: str) -> None:
        """With asynchronous batching it can be in a step that has yet to complete."""
        for batch in self.in_flight:
            batch.doubt({id})

    def abandon_steps(self) -> None:
        """These failed, or ran ahead for requests that have since ended."""
        while self.in_flight:
            self.recorder.step_completed(0, self.in_flight.popleft().requests)

    def review(self) -> None:
        """Record the blocks, ends and gauges as they are now, and flush."""
        scheduler, ended = self.processor.scheduler, {}
        while self.maybe_finished:
            id, error_type = self.maybe_finished.popitem()
            key = self.live[id].request_id if id in self.live else None
            if key is not None and key not in scheduler.active_requests and key not in scheduler.waiting_requests:
                ended[id] = error_type
        if self.tables is not None:
            for id in ended:
                self.tables.left_host(id, is_restored=False)
            cache_guard.run(self.tables.report)
        for id, error_type in ended.items():
            self._finish(id, error_type)
        self.report_queues()
        if self.recorder.is_snapshot_due(len(self.live)):
            running = self.recorder.batch & self.live.keys()
            started = {id: (prompt_tokens(self.live[id]), output_tokens(self.live[id])) for id in running}
            self.recorder.snapshot(self.live, started, cache_guard.run(self.tables.snapshot) if self.tables else None)

    def report_queues(self, is_paused: bool = False) -> None:
        scheduler, offloader = self.processor.scheduler, self.processor.offloading_manager
        swapped = len(offloader._request_id_to_cpu_blocks)
        running, waiting = len(scheduler.active_requests), len(scheduler.waiting_requests) - swapped
        self.recorder.queues(running, waiting, None if offloader._cpu_pool is None else swapped, is_paused)
        self.recorder.flush()

    def _finish(self, id: str, error_type: str | None) -> None:
        state = self.live.pop(id)
        self.prefilling.discard(id)
        self.unstarted.discard(id)
        reason = "error" if error_type else _finish_reason(state)
        tokens = output_tokens(state)
        self.recorder.unwritten.append(RequestAnswered(self.lane.key, id, reason, tokens, error_type))
        _prefix_guard.run(self._record_hashes, id, state, True)
        self.recorder.finished(id, reason, tokens, state.position_offset)
        self.recorder.flush()  # before its id can be announced again
        self.session.forget(id)
