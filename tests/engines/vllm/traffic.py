"""Plays a case on a real scheduler, as the engine core's loop does, and notes what happens to each request."""

from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field

from vllm import PoolingParams, SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.request import Request, RequestStatus

from engines.vllm import direct_count, schedulers
from engines.vllm.made_up_worker import STOP_TOKEN, MadeUpWorker
from otel_llm_inference.engines.vllm.core.scheduler import adopt

MAX_TURNS = 3000
PATIENCE = 100  # turns with no batch
DROP_COPIES = KvHintsEnvelope("0.1", "hint", [KvHintAction("drop", "cpu.invalidate", "1.0", {"scope": "request"})])


@dataclass
class Life:
    request: Request
    abort_turn: int | None
    steps: list = field(default_factory=list)
    hits: list = field(default_factory=list)  # tokens that it did not have to compute, at each admission
    preemptions: list = field(default_factory=list)
    holdings: list = field(default_factory=lambda: [(0, 0, 0)])
    output_tokens: int = 0
    reason: str | None = None
    prefill_length: int = 0
    lost: set = field(default_factory=set)  # positions of tokens that a preemption took from it
    recomputed: int = 0

    def stop_running(self):
        if len(self.hits) > len(self.preemptions):
            self.recomputed += len(self.lost.intersection(range(self.hits[-1], self.request.num_computed_tokens)))


class Traffic:
    def __init__(self, case):
        self.case = case
        self.scheduler = schedulers.build(case)
        adopt(self.scheduler)
        self.worker = MadeUpWorker(case)
        self.host = direct_count.host_of(self.scheduler, case)
        self.lives = {}
        self.batch_sizes = []
        self.step_tokens = Counter()
        self.reached = Counter()
        self._in_flight = deque()
        self._empty_steps = 0
        self._preempt, self.scheduler._preempt_request = self.scheduler._preempt_request, self._note_preemption

    def play(self):
        """Yield the name of each call into the scheduler, just after it."""
        last_arrival = max(arrival.turn for arrival in self.case.arrivals)
        for turn in range(MAX_TURNS):
            yield from self._arrive(turn)
            if self.scheduler.has_requests() or self.worker.is_copying:
                self.schedule()
                yield "schedule"
            elif self._in_flight:
                self.update()
                yield "update"
            elif turn > last_arrival:
                return
            yield from self._abort(turn)
            if len(self._in_flight) == self.case.steps_in_flight:
                self.update()
                yield "update"
            yield from self._reset(turn)
        left = {id: (each.status.name, each.num_computed_tokens) for id, each in self.scheduler.requests.items()}
        raise AssertionError(f"the engine never became idle: {left}")

    def add(self, id, prompt, arrival):
        sampling = SamplingParams(
            max_tokens=arrival.max_tokens, stop_token_ids=[STOP_TOKEN], prompt_logprobs=arrival.prompt_logprobs
        )
        parameters = (None, PoolingParams(task="embed")) if self.case.pooling else (sampling, None)
        hasher = get_request_block_hasher(self.case.match_unit or self.case.block_size, sha256)
        order = {"priority": arrival.priority, "arrival_time": len(self.lives)}
        hints = DROP_COPIES if arrival.drops_copies else None
        request = Request(
            id, prompt, *parameters, **order, block_hasher=hasher, kv_hints=hints, cache_salt=arrival.cache_salt
        )
        self.lives[id] = Life(request, None if arrival.abort_after is None else arrival.turn + arrival.abort_after)
        self.scheduler.add_request(request)

    def _arrive(self, turn):
        for number, arrival in enumerate(self.case.arrivals):
            if arrival.turn == turn:
                prompt = [10 + arrival.family] * arrival.common_tokens + [100 + number] * arrival.own_tokens
                for child in range(arrival.n):  # the front end makes n requests of one
                    self.add(f"{child}_r{number}", list(prompt), arrival)
                self.reached["n > 1"] += arrival.n > 1
                yield "add"

    def _abort(self, turn):
        for id, life in self.lives.items():
            # After a failed load vLLM can wait for ever for room to begin it again, so its client gives up.
            has_timed_out = self.worker.failed_loads and self._empty_steps == PATIENCE
            if life.reason is None and (life.abort_turn == turn or has_timed_out):
                self.reached["abort"] += 1
                self.scheduler.finish_requests([id], RequestStatus.FINISHED_ABORTED)
                self._end(life, "abort")
                yield "abort"

    def _reset(self, turn):
        for reset in self.case.resets:
            if reset.turn == turn:
                self.reached["reset while running"] += reset.running and bool(self.scheduler.running)
                with suppress(RuntimeError):  # vLLM refuses, after preempting, while a copy holds blocks
                    self.reached["reset"] += self.scheduler.reset_prefix_cache(reset.running, reset.connector)
                yield "reset"

    def schedule(self):
        output = self.scheduler.schedule()
        running = output.scheduled_cached_reqs
        starts = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        starts |= {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
        self._empty_steps = 0 if starts else self._empty_steps + 1
        if starts:
            self.batch_sizes.append(len(starts))
        for id, count in output.num_scheduled_tokens.items():
            life = self.lives[id]
            if len(life.hits) == len(life.preemptions):
                life.hits.append(starts[id])
                life.prefill_length = life.request.num_tokens
            life.steps.append(len(self.batch_sizes))
            prefill = sum(at < life.prefill_length for at in range(starts[id], starts[id] + count))
            self.step_tokens.update(prefill=prefill, decode=count - prefill)
            self.reached["chunked prefill"] += starts[id] + count < life.prefill_length
        self.reached["drafts"] += bool(output.scheduled_spec_decode_tokens)
        self.reached["two in flight"] += bool(starts and self._in_flight)
        self._in_flight.append((output, self.worker.execute(output, self.scheduler.requests)))

    @property
    def results(self):
        """What the worker has answered to the steps in flight."""
        return [result for _, result in self._in_flight]

    def update(self):
        answered = []
        for outputs in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
            for each in outputs.outputs:
                life = self.lives[each.request_id]
                life.output_tokens += len(each.new_token_ids)
                if each.finish_reason is not None:
                    self._end(life, str(each.finish_reason))
                elif life.request.status == RequestStatus.RUNNING:
                    answered.append(each.request_id)
        if self.case.draft_tokens and self.case.steps_in_flight == 1:
            self.scheduler.update_draft_token_ids(self.worker.draft(answered))

    def _end(self, life, reason):
        life.stop_running()
        life.reason = reason
        self.reached[f"ended by {reason}"] += 1

    def _note_preemption(self, request, *args, **kwargs):
        life = self.lives[request.request_id]
        sizes = {id: len(blocks) for id, blocks in direct_count.tables(self.scheduler).items()}
        life.stop_running()
        life.lost.update(range(request.num_computed_tokens))
        life.preemptions.append((len(self.batch_sizes) + 1, request.num_computed_tokens, sizes))
        self.reached["preemption"] += 1
        return self._preempt(request, *args, **kwargs)
