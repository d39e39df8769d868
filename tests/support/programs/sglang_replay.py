"""SGLang's real scheduler and event loop in virtual time, set against the replay's model of them on seeded loads.

The arguments are the page size, `overlap` or `normal`, `cache` or `no-cache`, and the number of loads.
It fails at the first difference, and otherwise prints what the loads brought about.
"""

import json
import sys
from array import array
from collections import Counter, deque
from math import inf
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[2]))

import rig_sglang_device
import torch
from sglang.srt.managers import scheduler as module
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs

from otel_llm_inference.tuning.inputs import Limits, Scenario
from otel_llm_inference.tuning.sglang_scheduler import SglangScheduler
from support.replay_loads import COST, NotingDevice, assert_same_times, for_sglang, load, seconds, shape, work_of

PAGE, IS_ASYNC, HAS_CACHE, LOADS = int(sys.argv[1]), sys.argv[2] == "overlap", sys.argv[3] == "cache", int(sys.argv[4])
POOL, SLOTS, LONGEST, STOP_TOKEN = 1024, 32, 96, 5


class RealRun:
    """It stands in for the scheduler's input and its clock, and chooses the tokens that the model samples."""

    def __init__(self, scheduler, jobs, tokens, limits):
        self.scheduler, self.jobs, self.tokens = scheduler, jobs, tokens
        self.shapes, self.times, self.seen = [], [[] for _ in jobs], Counter()
        self._now, self._free, self._ends, self._arrivals = 0, -inf, deque(), deque(range(len(jobs)))
        self._reqs = {}
        scheduler.tree_cache.reset()
        scheduler.schedule_planner._waiting_prefix_refresh_calls = 0
        scheduler.token_to_kv_pool_allocator.clear()
        scheduler.token_to_kv_pool_allocator.alloc(POOL - limits.blocks * PAGE)
        scheduler.max_total_num_tokens, scheduler.max_running_requests = limits.blocks * PAGE, limits.slots
        scheduler.chunked_prefill_size = limits.budget if limits.splits_prompts else None
        scheduler.max_prefill_tokens = 16384 if limits.splits_prompts else limits.budget
        with module.get_schedule().override(schedule_conservativeness=limits.conservativeness):
            scheduler.init_new_token_ratio_tracker()
        scheduler.ingest_requests, scheduler.run_batch = self._ingest, self._run_batch
        scheduler.process_batch_result, scheduler.on_idle = self._process, self._idle
        scheduler.gracefully_exit = False
        scheduler.run_event_loop()

    def _ingest(self):
        while self._arrivals and self.jobs[self._arrivals[0]].arrival <= self._now:
            job = self.jobs[index := self._arrivals.popleft()]
            most = job.max_tokens or None if job.stops_itself else job.output_tokens
            sampling = SamplingParams(max_new_tokens=most, stop_token_ids=[STOP_TOKEN], ignore_eos=job.ignores_eos)
            sampling.normalize(None)
            unused = dict.fromkeys(["input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob"])
            plain = {"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0, "stream": False}
            prompt = array("q", self.tokens[index][: job.prompt_tokens])
            self.scheduler.handle_generate_request(
                TokenizedGenerateReqInput(rid=str(index), input_ids=prompt, sampling_params=sampling, **unused, **plain)
            )

    def _idle(self):
        if self.scheduler.waiting_queue or self.scheduler.chunked_req:
            self.seen["idle with a queue"] += 1
            assert self.seen["idle with a queue"] < 10, "SGLang is stuck"
            return
        self.scheduler.new_token_ratio_tracker.reset()
        self.scheduler.gracefully_exit = not self._arrivals
        self._now = max(self._now, self.jobs[self._arrivals[0]].arrival) if self._arrivals else self._now

    def _run_batch(self, batch):
        if batch.forward_mode.is_extend():
            work = work_of([*zip(batch.extend_lens, batch.prefix_lens, strict=True)], [])
            self.seen["chunks"] += batch.chunked_req is not None
            for req, cached in zip(batch.reqs, batch.prefix_lens, strict=True):
                self.seen["cached tokens"] += cached * (req.rid not in self._reqs)
                self._reqs[req.rid] = req
        else:
            work = work_of([], batch.seq_lens_cpu.tolist())
            self.seen["queued"] += len(self.scheduler.waiting_queue) > 0
        self.shapes.append(shape(work, True))
        self._free = max(self._now, self._free) + seconds(COST, work)
        self._ends.append(self._free)
        return module.Scheduler.run_batch(self.scheduler, batch)

    def _process(self, batch, result):
        self._now, sampled = max(self._now, end := self._ends.popleft()), []
        for req in batch.reqs:
            job = self.jobs[int(req.rid)]
            stops = job.stops_itself and len(req.output_ids) + 1 == job.output_tokens
            sampled.append(STOP_TOKEN if stops else 10 + int(req.rid))
        result.next_token_ids = torch.tensor(sampled)
        module.Scheduler.process_batch_result(self.scheduler, batch, result)
        for req in batch.reqs:
            times = self.times[int(req.rid)]
            times += [end] * (len(req.output_ids) - len(times))

    @property
    def retractions(self):
        return sum(req.retraction_count for req in self._reqs.values())

    @property
    def has_aborted(self):
        return any((req.finished_reason or req.to_finish).to_json()["type"] == "abort" for req in self._reqs.values())


def compare(scheduler, seed):
    random = Random(seed)
    limits = Limits(
        "sglang",
        slots=random.choice([2, 5, SLOTS, SLOTS]),
        budget=random.choice([8, 24, 256]),
        blocks=random.choice([144, 160, 200, 1000]) // PAGE,
        block_size=PAGE,
        splits_prompts=random.random() < 0.8,
        caches_prefixes=HAS_CACHE,
        is_async=IS_ASYNC,
        conservativeness=random.choice([0.05, 0.3, 1]),
    )
    jobs, tokens = load(seed, LONGEST, longest_output=random.choice([24, 60]), last_token=STOP_TOKEN)
    jobs = for_sglang(jobs, seed)
    real, device = RealRun(scheduler, jobs, tokens, limits), NotingDevice(COST)
    try:
        model = SglangScheduler(Scenario(jobs, limits, COST), device).run()
    except ValueError:
        assert real.has_aborted, (seed, limits)
        return Counter(aborts=1)
    assert device.shapes == real.shapes, (seed, limits)
    assert (model.preemptions, model.cached_tokens) == (real.retractions, real.seen["cached tokens"]), seed
    assert_same_times(model, real.times)
    return real.seen + Counter(retractions=real.retractions, steps=len(real.shapes))


if __name__ == "__main__":
    arguments = ServerArgs(
        model_path=str(Path(__file__).parents[1] / "rig/model"),
        load_format="dummy",
        skip_tokenizer_init=True,
        device="cpu",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        page_size=PAGE,
        disable_overlap_schedule=not IS_ASYNC,
        disable_radix_cache=not HAS_CACHE,
        max_total_tokens=POOL,
        max_running_requests=SLOTS,
        log_level="error",
    )
    rig_sglang_device.skip_the_model()
    module.publish(arguments, role="scheduler", ranks=module.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    scheduler = module.Scheduler(arguments, PortArgs.init_new(arguments))
    type(scheduler.output_streamer).stream_output = lambda *_, **__: None  # no detokenizer listens
    print("RESULT", json.dumps(sum((compare(scheduler, seed) for seed in range(LOADS)), Counter())), flush=True)
