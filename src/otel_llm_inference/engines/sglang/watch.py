"""What is recorded of the scheduler."""

import time
from operator import attrgetter
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture.scheduler import digests, paging, samples
from otel_llm_inference.engines.sglang import added_work, config
from otel_llm_inference.engines.sglang.warmup_requests import WarmupRequests
from otel_llm_inference.journal.events import DraftsVerified, InputsEncoded, LimitsDescribed, PrefixCacheDescribed
from otel_llm_inference.native import choose
from otel_llm_inference.patching.guard import guard

HEALTH_CHECK = "HEALTH_CHECK"  # how such a request's id begins. SGLang's own metrics leave them out too
DIGEST_TOKENS = 16  # at least: a digest for each page of one token would cost more than all else
_READ = paging.RequestReaders(
    attrgetter("rid"),
    attrgetter("kv.kv_allocated_len"),
    lambda it: (len(it.origin_input_ids), len(it.output_ids)),
    lambda it: it.finished() and it.owner_list is None,
)
_report = choose(paging.report)
_pool_guard, _prefix_guard = guard("sglang.kv_cache.pools"), guard("sglang.kv_cache.prefixes")
_sampling_guard = guard("sglang.scheduler.sampling")


class Watch(paging.PagingRecorder):
    """The recorder of one SGLang scheduler."""

    def __init__(self, scheduler: Any, engine: str, expects_warmup: bool) -> None:
        self.drafts = 0 if scheduler.spec_algorithm.is_none() else config.of("spec").speculative_num_draft_tokens
        super().__init__(engine, scheduler.page_size, _READ, not self.drafts)
        self.scheduler, self.free_since = scheduler, 0
        self.ended: list[tuple[Any, int, int]] | None = None  # while a step's result is processed
        self.encoded: list[Any] = []  # the items that the step under way has given to an encoder
        self.warmups = WarmupRequests(scheduler.tokenizer, replicas=int(expects_warmup))
        self.own: set[str] = set()  # live health checks and warm-up requests, whose tokens no client gets
        self.host = getattr(scheduler.tree_cache, "full_kv_pool_host", None)
        self.is_hybrid = scheduler.is_hybrid_swa or scheduler.is_hybrid_ssm
        self.has_slots = type(scheduler.token_to_kv_pool_allocator).__name__ == "TokenToKVPoolAllocator"
        self.capacity = scheduler.pool_stats_observer.get_pool_stats().full_capacity
        self.digest_tokens = size = -(-DIGEST_TOKENS // self.page) * self.page
        eviction = "leaves" if config.of("memory").radix_eviction_policy == "lru" and not self.is_hybrid else None
        checkpoint = "state" if scheduler.is_hybrid_ssm else "window" if scheduler.is_hybrid_swa else None
        described = PrefixCacheDescribed(engine, size, eviction, self.page, checkpoint)
        self.is_hashing = not scheduler.disable_radix_cache and self.describe_prefixes(described)
        chunk, most = scheduler.chunked_prefill_size, scheduler.max_prefill_tokens
        launch.describe(LimitsDescribed(engine, scheduler.max_running_requests, min(chunk or most, most)))

    def arrive(self, request: Any) -> None:
        if (id := request.rid) in self.requests:
            return
        self.requests[id], prompt_tokens = request, len(request.origin_input_ids)
        asked = request.origin_input_ids, request.sampling_params, request.multimodal_inputs
        if id.startswith(HEALTH_CHECK) or self.warmups.take(*asked):
            self.own.add(id)
            self.live += 1
        elif self.scheduler.is_generation:
            sampling = request.sampling_params
            ending = bool(sampling.ignore_eos), int(sampling.min_new_tokens or 0)
            self.queued(id, "text_completion", prompt_tokens, sampling.max_new_tokens, False, request.priority, *ending)
            if described := _sampling_guard.run(added_work.describe_sampling, self.engine, request):
                self.unwritten.append(described)
        else:
            self.queued(id, "embeddings", prompt_tokens, None, priority=request.priority)

    def extend(self, batch: Any) -> None:
        requests, prefills, silent = batch.reqs, {}, []
        for at in range(len(requests) - len(batch.decoding_reqs or ())):
            prefills[id := (request := requests[at]).rid] = batch.extend_lens[at]
            if id not in self.running:
                self._admit(request, batch.prefix_lens[at])
            if request is batch.chunked_req or not request.sampling_params.max_new_tokens:
                silent.append(id)
        if self.own:
            silent = [*{*silent, *self.own_among(requests)}]
        self.step(requests, prefills, (len(requests) - len(prefills)) * (self.drafts or 1), self.free_since, silent)
        goes_on = batch.chunked_req and not self.scheduler.prefill_decode_interval  # else it takes turns with decodes
        self.chunk = (batch.chunked_req.rid, self.scheduled_steps) if goes_on else None

    def note_encoded(self, batch: Any) -> None:
        """SGLang finds out which inputs are not cached only as it runs the step."""
        encoded, self.encoded = self.encoded, []
        if tokens := dict(added_work.tokens_by_request(batch.reqs, encoded)):
            self.unwritten.append(InputsEncoded(self.engine, self.scheduled_steps, tokens))
            self.flush()

    def own_among(self, requests: list[Any]) -> list[str]:
        return [each.rid for each in requests if each.rid in self.own]

    def count_outputs(self, batch: Any) -> int:
        return sum([len(each.output_ids_through_stop) for each in batch.reqs if each.rid not in self.own])

    def count_drafts(self, batch: Any) -> None:
        """From the counters that SGLang gives each client. One of a step's tokens for a request is not a draft."""
        drafted = accepted = 0
        for request in batch.reqs:
            id, now = request.rid, (request.spec_verify_ct * (self.drafts - 1), request.spec_num_correct_drafts)
            if now[0] and self.requests.get(id) is request and id not in self.own:
                before = self.draft_counts.get(id, (0, 0))
                self.draft_counts[id] = now
                drafted, accepted = drafted + now[0] - before[0], accepted + now[1] - before[1]
        if drafted > 0:
            self.unwritten.append(DraftsVerified(self.engine, drafted, accepted))

    def end(self, ended: list[tuple[Any, int, int]]) -> None:
        for request, computed, left_in_tree in ended:
            if self.is_hashing and left_in_tree > (prompt_tokens := len(request.origin_input_ids)):
                tokens = (request.origin_input_ids + request.output_ids)[:left_in_tree]
                _prefix_guard.run(self._hash_output, request, tokens, prompt_tokens // self.digest_tokens)
            finish = request.finished_reason or request.to_finish
            reason = reason_of(finish and finish.to_json())
            self.own.discard(request.rid)
            self.finish(request.rid, reason, len(request.output_ids_through_stop), computed)
        self.flush()

    def review(self) -> None:
        """Record the gauges as they are now, and flush."""
        scheduler, waiting = self.scheduler, len(self.requests) - len(self.running)
        # It reserves room for the tokens that requests may yet generate, so the pool does not show when it is short.
        is_full = bool(waiting) and (scheduler.prefill_admission_no_token or scheduler.running_batch.batch_is_full)
        if waiting or self.held or self.chunk:
            compiling = {each.rid: "grammar" for each in scheduler.grammar_manager.grammar_queue}
            self.hold(self.passed_over | compiling | self.parked())
        _report(self, scheduler.pause_state.paused, is_full, _pool_guard.run(self._count_pools, scheduler, self.page))

    def _count_pools(self, scheduler: Any, page: int) -> tuple[int, int, int]:
        if self.is_hybrid:
            stats = scheduler.pool_stats_observer.get_pool_stats()
            free, cached = stats.full_available_size, stats.full_evictable_size
        else:  # the same figures, in far fewer calls
            slots, cached = scheduler.token_to_kv_pool_allocator, scheduler.tree_cache.evictable_size()
            # Its own method takes `len` of both tensors, which runs Python in torch.
            free = slots.free_pages.numel() + slots.release_pages.numel() if self.has_slots else slots.available_size()
        if self.host is not None:
            self.host_pool(self.host.logical_size, self.host.available_size())
        return (self.capacity - free - cached) // page, cached // page, free // page

    def _admit(self, request: Any, cached: int) -> None:
        self.arrive(request)  # in case a hook that sees arrivals is off
        if self.is_hashing:
            _prefix_guard.run(self._hash_prompt, request)
        loaded = 0 if request.retraction_count else request.cached_tokens_host + request.cached_tokens_storage
        self.start(request.rid, cached, len(request.origin_input_ids), loaded)

    def _hash_prompt(self, request: Any) -> None:
        tokens, salt, matched = request.origin_input_ids, _salt(request), None
        if self.is_hybrid:
            matched = max(request.swa_branching_seqlen or 0, request.mamba_branching_seqlen or 0)
        found, limit = (
            digests.of_tokens(tokens, self.digest_tokens, 0, salt),
            request._compute_max_prefix_len(len(tokens)),
        )
        self.hashed(request.rid, 0, found, limit, matched, samples.of_prompt(tokens, salt))

    def _hash_output(self, request: Any, tokens: Any, first: int) -> None:
        self.hashed(request.rid, first, digests.of_tokens(tokens, self.digest_tokens, first, _salt(request)))


def _salt(request: Any) -> str:
    """What SGLang keys its cache with besides the tokens. The extra key names a LoRA adapter."""
    return repr((request.extra_key, request.cache_salt)) if request.extra_key or request.cache_salt else ""


def reason_of(finish: dict[str, Any] | None) -> str:
    """SGLang ends a request that it cannot serve as an abort with a status."""
    return "abort" if not finish else "error" if finish.get("status_code") else str(finish["type"])


def arrival(batch: Any, began: int) -> int:
    """Once it has waited for the device, SGLang stamps each request that is still in the batch, by our clock."""
    for request in batch.reqs:
        at = request.time_stats
        stamp = max(at.last_decode_finish_time, at.last_prefill_finished_time, at.last_chunked_prefill_finish_time)
        if (nanoseconds := int(stamp * 1e9)) >= began:
            return nanoseconds
    return time.monotonic_ns()
