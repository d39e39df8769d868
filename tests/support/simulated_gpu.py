"""An asynchronous engine on a simulated GPU, which feeds the fold in virtual time and knows the truth."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

from otel_llm_inference.journal import events
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.observer import Observer
from support.rig.gpu_curve import CURVES, LARGEST_GRAPH, padded

ENGINE, MS, SECOND = "engine", 10**6, 10**9


@dataclass(eq=False)
class Job:
    """A request of the load. Its arrival is in seconds."""

    id: str
    arrival: float
    prompt: int
    outputs: int
    image_tokens: int = 0
    logprobs: int | None = None
    computed: int = 0
    scheduled_outputs: int = 0
    received: int = 0


def chat(rate, seconds, seed=1, prompt=900, images=0.0):
    """Poisson arrivals with log-normal lengths. `images` is the share of requests that have one."""
    chance, jobs, time = random.Random(seed), [], 0.0
    while (time := time + chance.expovariate(rate)) < seconds:
        tokens = max(8, min(30_000, round(chance.lognormvariate(0, 1) * prompt)))
        image_tokens = min(tokens, 4096) * 3 // 4 if chance.random() < images else 0
        jobs.append(Job(f"r{len(jobs)}", time, tokens, round(chance.lognormvariate(0, 0.6) * 220) + 2, image_tokens))
    return jobs


@dataclass
class Seen(Observer):
    """What the fold made of the run."""

    slowdowns: list = field(default_factory=list)  # each with its cause
    requests: dict = field(default_factory=dict)
    steps: dict = field(default_factory=dict)

    def slowdown_diagnosed(self, engine, slowdown, cause):
        self.slowdowns.append((slowdown, cause))

    def request_closed(self, engine, request, end):
        self.requests[request.id] = request

    def step_ended(self, engine, step, start, end):
        self.steps[step.number] = step

    def part(self, name):
        return sum(request.account.parts.get(name, 0) for request in self.requests.values())

    @property
    def lost_share(self):
        busy = sum(step.times[1] - step.times[0] for step in self.steps.values())
        return sum(slowdown.lost for slowdown, _ in self.slowdowns) / busy


@dataclass
class SimulatedGpu:
    """The engine's loop and its device."""

    curve: object = CURVES["8b"]
    slots: int = 1024
    budget: int = 8192
    noise: float = 0.02
    draft_tokens: int = 0
    eager_launch_ms: float = 10
    logprobs_ms: float = 12  # for each row that asks for them
    sync: str | None = None  # the launch waits for the device: `always`, or on a `change` of the batch
    slower: object = lambda seconds: 1  # by what factor the device is slow at that time
    slow_launch_ms: object = lambda seconds: 0
    tells_padding: bool = True
    seed: int = 1

    def run(self, jobs):
        self.seen, self._chance = Seen(), random.Random(self.seed)
        self.launch = Launch(self.seen)
        self.true_times, self.true_interference = {}, Counter()  # by step, and by request
        self.now = self._began = self._free = self._ticked = SECOND
        self._waiting, self._running, self._in_flight = deque(), [], deque()
        self._batch, self._queues, self._number = {}, None, 0
        self._record(events.EngineSeen(ENGINE, ENGINE, "vllm", "1", "model"))
        self._record(events.LimitsDescribed(ENGINE, self.slots, self.budget))
        self._count_queues()
        coming = deque(sorted(jobs, key=lambda job: job.arrival))
        while coming or self._waiting or self._running:
            if not (self._waiting or self._running):
                self._rest_until(self._arrival(coming[0]))
            while coming and self._arrival(coming[0]) <= self.now:
                self._queue(coming.popleft())
            if not self._step() or len(self._in_flight) == 2:
                self._pick_up()
            if self.now - self._ticked > 100 * MS:
                self._ticked = self.now
                self.launch.tick(self.now)
        self.launch.tick(self.now + 20 * SECOND)
        self.engine = self.launch.engines[ENGINE]
        return self

    def errors(self):
        """By what share each step differed from what was expected of it: those that only decode, and the others."""
        found = [], []
        for number, step in self.seen.steps.items():
            found[step.workload.prefill_tokens > 0].append(abs(step.usual / self.true_times[number] - 1))
        return found

    def _rest_until(self, time):
        while self._ticked + 100 * MS < time:
            self._ticked = max(self.now, self._ticked + 100 * MS)
            self.launch.tick(self._ticked)
        self.now = max(self.now, time)

    def _arrival(self, job):
        return self._began + round(job.arrival * SECOND)

    def _record(self, *recorded):
        for event in recorded:
            self.launch.apply(event, self.now, 1)

    def _count_queues(self):
        if (queues := events.QueuesChanged(ENGINE, len(self._running), len(self._waiting))) != self._queues:
            self._queues = queues
            self._record(queues)

    def _queue(self, job):
        self._waiting.append(job)
        self._record(events.RequestQueued(ENGINE, job.id, "text_completion", job.prompt, job.outputs))
        if job.logprobs is not None:
            self._record(events.SamplingDescribed(ENGINE, job.id, job.logprobs))
        self._count_queues()

    def _schedule(self):
        room, batch = self.budget, {}
        for job in self._running:
            if room > 0 and job.scheduled_outputs < job.outputs:
                batch[job] = min(room, max(0, job.prompt - job.computed) or 1 + self.draft_tokens)
                room -= batch[job]
        while self._waiting and room > 0 and len(self._running) < self.slots:
            self._running.append(job := self._waiting.popleft())
            batch[job] = min(room, job.prompt)
            room -= batch[job]
        return batch

    def _step(self):
        began, batch = self.now, self._schedule()
        self.now += 150_000 + 2000 * len(batch)
        if not batch:
            return False
        self._number += 1
        number, tokens = self._number, sum(batch.values())
        prefills = {job.id: count for job, count in batch.items() if job.computed < job.prompt}
        new = [job for job in batch if not job.computed]
        self._record(*(events.RequestAdmitted(ENGINE, job.id, number, 0, job.prompt) for job in new))
        joined, left = ([job.id for job in a if job not in b] for a, b in ((batch, self._batch), (self._batch, batch)))
        work = sum(prefills.values()), tokens - sum(prefills.values())
        self._record(events.StepScheduled(ENGINE, number, len(batch), joined, left, *work, began, prefills))
        if images := {job.id: [job.image_tokens] for job in new if job.image_tokens}:
            self._record(events.InputsEncoded(ENGINE, number, images))
        self._count_queues()
        self._launch(batch, prefills)
        self._batch = batch
        for job, count in batch.items():
            job.computed += count if job.id in prefills else 1
            job.scheduled_outputs += job.computed >= job.prompt
        self._in_flight.append((number, self._free, {job: job.computed >= job.prompt for job in batch}))
        return True

    def _seconds(self, batch, with_logprobs=True):
        images = [job.image_tokens for job in batch if not job.computed]
        extra_ms = sum(0.018 * each + 6.4e-6 * each**2 for each in images)
        extra_ms += self.logprobs_ms * sum(job.logprobs is not None for job in batch) * with_logprobs
        return self.curve.seconds([(count, job.computed) for job, count in batch.items()]) + extra_ms / 1000

    def _launch(self, batch, prefills):
        start, tokens, seconds = self.now, sum(batch.values()), (self.now - self._began) / SECOND
        self.now += 300_000 + round(self.slow_launch_ms(seconds) * MS)
        if self.sync == "always" or (self.sync == "change" and [*batch.values()] != [*self._batch.values()]):
            self.now = max(self.now, self._free)
        healthy, on_device = (
            self._seconds(batch) * SECOND * self._chance.gauss(1, self.noise),
            max(self.now, self._free),
        )
        self.now += round(MS * (self.eager_launch_ms if tokens > LARGEST_GRAPH else 3 if prefills else 0.4))
        self._free = max(on_device + round(healthy * self.slower(seconds)), self.now + 50_000)
        self.true_times[self._number] = took = self._free - on_device
        if decoding := {job: count for job, count in batch.items() if job.id not in prefills}:
            alone = [self._seconds(decoding, with_logprobs) * SECOND for with_logprobs in (False, True)]
            whole = took if prefills else alone[1]
            for job in decoding if whole > alone[0] else ():
                self.true_interference[job.id] += max(0, whole - alone[job.logprobs is not None])
        size = padded(tokens)
        graph = ("", None, None, 0) if tokens > LARGEST_GRAPH else ("graph", f"tokens={size}", None, size - tokens)
        buckets = [graph] if self.tells_padding else []
        self._record(events.StepExecuted(ENGINE, self._number, 0, start, self.now, None, buckets, tokens))

    def _pick_up(self):
        number, ready, has_token = self._in_flight.popleft()
        arrived = max(self.now + 40_000, ready + 30_000)
        self.now = arrived + 100_000 + 2000 * len(has_token)
        without = [job.id for job in has_token if not has_token[job]]
        self._record(events.StepCompleted(ENGINE, number, len(has_token) - len(without), without, arrived))
        for job in filter(has_token.get, has_token):
            job.received += 1
            if job.received == job.outputs:
                self._running.remove(job)
                self._record(events.RequestFinished(ENGINE, job.id, "length", job.outputs, job.computed))
        self._count_queues()
