"""The replay's model of the scheduler, set against vLLM's own, step for step."""

import os
from collections import Counter, deque
from math import floor, inf
from random import Random

import pytest
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request

from engines.vllm import schedulers
from engines.vllm.cases import Case
from otel_llm_inference.tuning.inputs import Limits, Scenario
from otel_llm_inference.tuning.vllm_scheduler import VllmScheduler
from support.replay_loads import COST, WITHOUT_CONTEXT, NotingDevice, assert_same_times, load, seconds, shape, work_of

pytestmark = pytest.mark.engine

SEEDS = int(os.environ.get("EXAMPLES", "12"))
LONGEST, BLOCK = 48, 4
TIGHT = [14, 17, 24]


@pytest.fixture(autouse=True)
def settings_kept():
    config = schedulers.build(Case([])).scheduler_config
    before = dict(vars(config))
    yield
    vars(config).update(before)


def real_scheduler(limits):
    case = Case(
        [],
        block_size=limits.block_size,
        blocks=limits.blocks + 1,  # with the null block
        token_budget=limits.budget,
        prefix_caching=limits.caches_prefixes,
        policy="priority" if limits.has_priorities else "fcfs",
        steps_in_flight=1 + limits.is_async,
        draft_tokens=limits.draft_tokens,
        longest=limits.block_size * min(limits.blocks, 32),
    )
    scheduler = schedulers.build(case)
    scheduler.max_model_len = 1000  # which no job comes near
    scheduler.kv_cache_manager.max_model_len = 1000
    scheduler.max_num_running_reqs = scheduler.max_num_active_reqs = limits.slots
    scheduler.scheduler_config.long_prefill_token_threshold = limits.chunk
    scheduler.scheduler_config.enable_chunked_prefill = limits.splits_prompts
    scheduler.scheduler_reserve_full_isl = limits.reserves_prompts
    scheduler.kv_cache_manager.watermark_blocks = limits.spare_blocks
    scheduler.num_lookahead_tokens *= limits.looks_ahead
    return scheduler


class RealRun:
    """The engine core's loop round a real scheduler, with a worker that answers in virtual time."""

    def __init__(self, scenario, tokens):
        self.jobs, self.limits, self.cost, self.tokens = scenario.jobs, scenario.limits, scenario.cost, tokens
        self.scheduler = real_scheduler(self.limits)
        self.shapes, self.times = [], [[] for _ in self.jobs]
        self.seen, self.most_blocks, self.most_running = Counter(), 0, 0
        self._prefill, self._decodes, self._made = {}, Counter(), Counter()
        now, free, arrivals, in_flight = 0, -inf, deque(range(len(self.jobs))), deque()
        while arrivals or in_flight or self.scheduler.has_requests():
            if not (in_flight or self.scheduler.has_requests()):
                now = max(now, self.jobs[arrivals[0]].arrival)
            while arrivals and self.jobs[arrivals[0]].arrival <= now:
                self._add(arrivals.popleft())
            output = self.scheduler.schedule()
            work, result = self._execute(output)
            if work.rows:
                self.shapes.append(shape(work, "context" in self.cost.prices))
                free = max(now, free) + seconds(self.cost, work)
                in_flight.append((free, output, result))
            if in_flight and (len(in_flight) > self.limits.is_async or not work.rows):
                now = max(now, in_flight[0][0])
                self._update(*in_flight.popleft())
            self.seen["turns"] += 1
            assert self.seen["turns"] < 20_000

    def _add(self, index):
        job = self.jobs[index]
        sampling = SamplingParams(max_tokens=job.output_tokens + 20 * job.stops_itself)
        hasher = get_request_block_hasher(self.limits.block_size, sha256)
        prompt = self.tokens[index][: job.prompt_tokens]
        request = Request(str(index), prompt, sampling, None, arrival_time=index, block_hasher=hasher)
        request.priority = job.priority
        self.scheduler.add_request(request)

    def _execute(self, output):
        scheduler, prefills, decodes, drafts, sampled = self.scheduler, [], [], 0, []
        self.seen["preemptions"] += len(output.preempted_req_ids)
        for new in output.scheduled_new_reqs:
            again = new.req_id in self._prefill
            self.seen["hits after preemption" if again else "cached tokens"] += new.num_computed_tokens
            self._prefill[new.req_id], self._decodes[new.req_id] = scheduler.requests[new.req_id].num_tokens, 0
        for id, count in output.num_scheduled_tokens.items():
            request, job = scheduler.requests[id], self.jobs[int(id)]
            own_drafts = len(output.scheduled_spec_decode_tokens.get(id, ()))
            drafts, before = drafts + own_drafts, request.num_computed_tokens - count
            if before < self._prefill[id]:
                prefills.append((count - own_drafts, before))
                new = int(before + count >= self._prefill[id])
                self.seen.update({"chunks": not new, "padded prefills": bool(own_drafts)})
            else:
                decodes.append(before + 1)
                step = self._decodes[id] = self._decodes[id] + 1
                new = floor(step * (1 + job.accepted_drafts)) - floor((step - 1) * (1 + job.accepted_drafts))
                self.seen["drafts"] += own_drafts
            sampled.append([10 + int(id)] * new)
        if sampled:
            free = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
            self.most_blocks = max(self.most_blocks, self.limits.blocks - free)
            self.most_running = max(self.most_running, len(scheduler.running))
            self.seen["full slots"] += len(scheduler.running) == self.limits.slots and bool(scheduler.waiting)
        result = ModelRunnerOutput(req_ids=list(output.num_scheduled_tokens), sampled_token_ids=sampled)
        return work_of(prefills, decodes, drafts), result

    def _update(self, now, output, result):
        for id, new in zip(result.req_ids, result.sampled_token_ids, strict=True):
            self._made[id] += len(new)
            if (request := self.scheduler.requests.get(id)) and self._made[id] >= self.jobs[int(id)].output_tokens:
                request.max_tokens = self.jobs[int(id)].output_tokens  # as a stop token would, with no warning
        answered = []
        for outputs in self.scheduler.update_from_output(output, result).values():
            for each in outputs.outputs:
                self.times[int(each.request_id)].append(now)
                answered.append(each.request_id)
        if self.limits.draft_tokens and not self.limits.is_async:
            drafts = [[3] * self.limits.draft_tokens for _ in answered]
            self.scheduler.update_draft_token_ids(DraftTokenIds(answered, drafts))


# The choices of limits, and what the loads must bring about for the comparison to mean something.
FEATURES = {
    "slots": ({"slots": [1, 2, 5]}, ["full slots"]),
    "budget": ({"budget": [3, 8, 20]}, ["chunks"]),
    "long prefill threshold": ({"budget": [8, 20, 64], "chunk": [3, 6]}, ["chunks"]),
    "whole prompts": ({"budget": [48], "splits_prompts": [False], "blocks": [20, 200]}, ["preemptions"]),
    "preemption": ({"blocks": TIGHT, "caches_prefixes": [False], "budget": [8, 64]}, ["preemptions"]),
    "prefix cache": ({"blocks": [*TIGHT, 50], "budget": [8, 64]}, ["cached tokens", "hits after preemption"]),
    "admission": ({"blocks": TIGHT, "budget": [8], "reserves_prompts": [False], "spare_blocks": [0, 3]}, ["chunks"]),
    "priorities": (
        {"has_priorities": [True], "blocks": TIGHT, "slots": [3, 64], "budget": [8, 64], "chunk": [0, 5]},
        ["preemptions", "full slots"],
    ),
    "speculation": (
        {"draft_tokens": [1, 3], "blocks": [17, 24, 200], "looks_ahead": [True, False], "has_priorities": [True, False]}
        | {"slots": [6], "budget": [24, 64]},
        ["drafts", "preemptions", "padded prefills"],
    ),
}


@pytest.mark.parametrize("is_async", [False, True], ids=["synchronous", "asynchronous"])
@pytest.mark.parametrize("feature", FEATURES)
def test_the_model_schedules_the_same_steps_at_the_same_times(feature, is_async):
    choices, needed = FEATURES[feature]
    seen = Counter()
    for seed in range(SEEDS):
        random = Random(f"{feature} {seed}")
        chosen = {name: random.choice(values) for name, values in choices.items()}
        usual = {"slots": 64, "budget": 256, "blocks": 200, "block_size": BLOCK, "is_async": is_async}
        limits = Limits("vllm", **usual | chosen)
        jobs, tokens = load(random.random(), LONGEST, limits.draft_tokens)
        scenario = Scenario(jobs, limits, WITHOUT_CONTEXT if limits.draft_tokens else COST)
        real, device = RealRun(scenario, tokens), NotingDevice(scenario.cost)
        replayed = VllmScheduler(scenario, device).run()

        assert device.shapes == real.shapes, (seed, limits)
        assert (replayed.preemptions, replayed.cached_tokens) == (real.seen["preemptions"], real.seen["cached tokens"])
        assert (replayed.most_running, replayed.most_blocks) == (real.most_running, real.most_blocks), seed
        assert_same_times(replayed, real.times)
        seen += real.seen
    assert [name for name in needed if not seen[name]] == []
