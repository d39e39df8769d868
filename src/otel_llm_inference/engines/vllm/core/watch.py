"""What is recorded of a V1 scheduler when more has happened than a steady step."""

from typing import Any

from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder
from otel_llm_inference.engines.vllm import identity
from otel_llm_inference.engines.vllm.core import added_work, disaggregation, limits
from otel_llm_inference.engines.vllm.kv_cache import prefixes
from otel_llm_inference.engines.vllm.kv_cache.cache import CacheWatch
from otel_llm_inference.patching.guard import guard

# Block tables change more often between releases than the rest, so they may fail alone.
cache_guard, _prefix_guard = guard("vllm.kv_cache"), guard("vllm.kv_cache.prefixes")
_schedule_guard, _admission_guard = guard("vllm.scheduler.schedule"), guard("vllm.scheduler.admission")
_sampling_guard, _encoder_guard = guard("vllm.scheduler.sampling"), guard("vllm.scheduler.encoder")


class Watch(SchedulerRecorder):
    """Holds no reference to its scheduler, which would keep that alive."""

    __slots__ = (
        "_limits",
        "_sees_pauses",
        "cache",
        "ended",
        "has_had_sessions",
        "hashing",
        "needs_review",
        "passed_over",
        "plain_options",
        "prefilling",
    )

    def __init__(self, scheduler: Any) -> None:
        super().__init__(identity.introduce(scheduler.vllm_config))
        has_cache = not hasattr(scheduler, "kv_cache_config") or bool(scheduler.kv_cache_config.kv_cache_groups)
        self.cache = cache_guard.run(CacheWatch, scheduler, self) if has_cache else None
        self.hashing = _prefix_guard.run(prefixes.describe, scheduler, self) if self.cache else None
        self.ended: list[Any] = []
        self.prefilling: set[str] = set()
        self.passed_over = limits.passed_over(scheduler)
        self._limits = _admission_guard.run(limits.describe, self.engine, scheduler)
        self.plain_options: dict[str, object] | None = None  # until a request shows which options this release has
        self.has_had_sessions = False
        self.needs_review = True  # after the next call into the scheduler, whatever that does
        # A pause that cannot be seen must not pass for a stall.
        self._sees_pauses = not hasattr(scheduler, "pause_state") or guard("vllm.scheduler.pause").state is not None

    def admit(self, scheduler: Any, output: Any) -> dict[str, int]:
        """Return each request's prefill tokens in the step."""
        tokens, requests, prefills = output.num_scheduled_tokens, scheduler.requests, {}
        joined = [*getattr(output.scheduled_cached_reqs, "resumed_req_ids", ())]
        for new in output.scheduled_new_reqs:
            joined.append(new.req_id)
        for id in joined:
            self.prefilling.add(id)
            request = requests[id]
            self._record_hashes(request, is_output=False)
            cached = request.num_computed_tokens - tokens[id]
            self.admitted(id, cached, request.num_prompt_tokens, prefixes.loaded_tokens(request, cached))
        for id in tuple(self.prefilling):
            if id in tokens:
                # A prompt's last token can be scheduled together with speculative ones.
                beyond_prompt = requests[id].num_computed_tokens - requests[id].num_tokens
                prefills[id] = tokens[id] - max(0, beyond_prompt)
                if beyond_prompt >= 0:
                    self.prefilling.remove(id)
        return prefills

    def note_sampling(self, scheduler: Any, request: Any) -> None:
        if (plain := self.plain_options) is None:
            plain = self.plain_options = added_work.plain_options(request.sampling_params)
        if described := _sampling_guard.run(added_work.describe_sampling, self.engine, scheduler, request, plain):
            self.unwritten.append(described)

    def note_encoded(self, scheduler: Any, output: Any) -> None:
        if inputs := _encoder_guard.run(
            added_work.describe_inputs, self.engine, self.scheduled_steps, scheduler, output
        ):
            self.unwritten.append(inputs)

    def note_held(self, scheduler: Any, output: Any) -> None:
        known = self._limits, self.passed_over, self.prefilling
        self.hold(_admission_guard.run(limits.reasons_held, scheduler, output, *known) or {})

    def review(self, scheduler: Any, output: Any = None) -> None:
        """Record the blocks, ends and gauges as they are now, and flush."""
        try:
            cache, ended, self.ended, self.needs_review = self.cache, self.ended, [], True
            if cache is not None:
                if _schedule_guard.state != "active":  # nothing has shown which tables grew
                    cache.stale.update(scheduler.requests)
                for request in ended:
                    cache.stale.add(request.request_id)
                    if cache.host is not None:
                        cache.host.forget(request.request_id)
                cache_guard.run(cache.read, scheduler, output)
                self.cache = None if cache_guard.stopped else cache
            for request in ended:
                self.record_end(request)
            are_all_queued = self.count_queues(scheduler)
            if self.is_snapshot_due(len(scheduler.requests)):
                self._snapshot(scheduler)
            if cache is not None and cache.is_plain and not cache.has_work_left and are_all_queued:
                are_hooks_on = _schedule_guard.state == cache_guard.state == "active"
                self.needs_review = self.has_had_sessions or self.log is not None or not are_hooks_on
        finally:
            self.flush()

    def record_end(self, request: Any) -> None:
        if disaggregation.is_lease_release(request):
            return
        self.prefilling.discard(request.request_id)
        self._record_hashes(request, is_output=True)
        reason = str(request.get_finished_reason())
        self.finished(request.request_id, reason, request.num_output_tokens, request.num_computed_tokens)

    def count_queues(self, scheduler: Any) -> bool:
        """Return whether it is at work on all of its requests, each either running or waiting."""
        # In the middle of an update, requests that have ended are still in the queues.
        running, waiting = scheduler.get_request_counts() if scheduler.requests else (0, 0)
        unfinished = self._sees_pauses and scheduler.get_num_unfinished_requests()
        self.queues(running, waiting, None, not unfinished)
        return bool(0 < unfinished == running + waiting == len(scheduler.requests) == self.live)

    def sample(self, request: Any) -> list[int]:
        """For the extension, which samples only the plainest prompts itself."""
        return _prefix_guard.run(prefixes.sample, request) or []

    loaded_tokens = staticmethod(prefixes.loaded_tokens)  # for the extension too

    def _record_hashes(self, request: Any, is_output: bool) -> None:
        if self.hashing is not None:
            _prefix_guard.run(prefixes.record, self, request, *self.hashing, is_output)

    def _snapshot(self, scheduler: Any) -> None:
        requests = scheduler.requests
        running = [each for each in scheduler.running if each.request_id in requests and not each.is_finished()]
        started = {each.request_id: (each.num_prompt_tokens, each.num_output_tokens) for each in running}
        if self.snapshot(requests, started, cache_guard.run(self.cache.snapshot) if self.cache else None):
            self.prefilling &= requests.keys()
            # A request that a connector keeps may have ended unseen, and would pass for a live holder.
            for request in requests.values():
                if request.is_finished():
                    self.record_end(request)
