"""Data-parallel ranks of a MoE model in virtual time, with the truth. Each follows vLLM's data-parallel loop."""

import random
from collections import Counter, deque
from dataclasses import dataclass
from operator import attrgetter

from otel_llm_inference.journal import events
from otel_llm_inference.journal.records import Record
from otel_llm_inference.settings import Settings
from support import soundness
from support.in_memory import InMemoryReporter
from support.rig.gpu_curve import CURVES, LARGEST_GRAPH
from support.telemetry import Telemetry

MS, SECOND = 10**6, 10**9
BUDGET, SYNC_INTERVAL = 8192, 16


def key_of(rank):
    return f"moe.{rank}" if rank else "moe"


class Rank:
    """One rank's scheduler and worker, with asynchronous scheduling."""

    def __init__(self, index, jobs, records):
        self.index, self.key, self.now, self._records = index, key_of(index), SECOND, records
        self.coming, self.waiting, self.running, self.in_flight = deque(jobs), deque(), [], deque()
        self.batch, self._last_batch, self._queues, self.number = {}, {}, None, 0
        self.record(events.EngineSeen(self.key, "moe", "vllm", "1", "model", index))
        self.record(events.LimitsDescribed(self.key, 1024, BUDGET))
        self.record(events.EngineDescribed(self.key, "settings", {"max_model_len": 32768}))
        self._count_queues()

    @property
    def next_arrival(self):
        return SECOND + round(self.coming[0].arrival * SECOND) if self.coming else float("inf")

    def record(self, *recorded):
        self._records.append(Record(self.now, 0, recorded, pid=100 + self.index))

    def read_requests(self):
        while self.next_arrival <= self.now:
            self.waiting.append(job := self.coming.popleft())
            self.record(events.RequestQueued(self.key, job.id, "text_completion", job.prompt, job.outputs))
            self._count_queues()

    def schedule(self):
        """With nothing to run, it reads its last result and goes on to a dummy batch."""
        began, room, self.batch = self.now, BUDGET, {}
        for job in self.running:
            if room and job.scheduled_outputs < job.outputs:
                self.batch[job] = min(room, max(1, job.prompt - job.computed))
                room -= self.batch[job]
        while self.waiting and room:
            self.running.append(job := self.waiting.popleft())
            self.batch[job] = min(room, job.prompt)
            room -= self.batch[job]
        self.now += 150_000
        self.prefills = {job.id: count for job, count in self.batch.items() if job.computed < job.prompt}
        self.tokens = sum(self.batch.values()) or 1
        self.decode_tokens = self.tokens - sum(self.prefills.values())
        if self.batch:
            self._record_step(began)
        elif self.in_flight:
            self.pick_up()
        self.launched = self.now

    def _record_step(self, began):
        self.number += 1
        batch, last, self._last_batch = self.batch, self._last_batch, self.batch
        new = [events.RequestAdmitted(self.key, it.id, self.number, 0, it.prompt) for it in batch if not it.computed]
        joined, left = ([job.id for job in a if job not in b] for a, b in ((batch, last), (last, batch)))
        work = self.tokens - self.decode_tokens, self.decode_tokens, began, self.prefills
        self.record(*new, events.StepScheduled(self.key, self.number, len(batch), joined, left, *work))
        self._count_queues()

    def finish_launch(self, ready):
        self.record(events.StepExecuted(self.key, self.number, 0, self.launched, self.now, None, (), self.tokens))
        for job, count in self.batch.items():
            job.computed += count
            job.scheduled_outputs += job.computed >= job.prompt
        self.in_flight.append((self.number, ready, {job: job.computed >= job.prompt for job in self.batch}))
        if len(self.in_flight) == 2:
            self.pick_up()

    def pick_up(self):
        number, ready, has_token = self.in_flight.popleft()
        arrived = max(self.now + 40_000, ready + 30_000)
        self.now = arrived + 100_000
        without = [job.id for job in has_token if not has_token[job]]
        self.record(events.StepCompleted(self.key, number, len(has_token) - len(without), without, arrived))
        for job in filter(has_token.get, has_token):
            job.received += 1
            if job.received == job.outputs:
                self.running.remove(job)
                self.record(events.RequestFinished(self.key, job.id, "length", job.outputs, job.computed))
        self._count_queues()

    def _count_queues(self):
        if (queues := events.QueuesChanged(self.key, len(self.running), len(self.waiting))) != self._queues:
            self._queues = queues
            self.record(queues)


@dataclass(eq=False)
class SimulatedRanks:
    """The ranks and their devices, which all finish a pass when the slowest does."""

    curve: object = CURVES["moe"]
    tells_decodes: bool = True  # as the newer model runner's collective does
    slow_device: object = lambda rank, seconds: 1  # by what factor
    slow_host_ms: object = lambda rank, seconds: 0

    def run(self, jobs_by_rank):
        self.records, self._chance, self._free = [], random.Random(1), 0
        self.true_interference = Counter()  # by request
        self.true_loss = Counter()  # to a slow device, by each rank that had requests and whether any prefilled
        self.true_blame = Counter()  # by victim, culprit and the culprit's rank
        self.ranks = ranks = [Rank(index, jobs, self.records) for index, jobs in enumerate(jobs_by_rank)]
        while any(rank.coming for rank in ranks):
            self._meet(max(ranks[0].now, min(rank.next_arrival for rank in ranks)))
            self._run_wave()
        self.records.sort(key=attrgetter("time"))
        return self

    def _meet(self, time):
        for rank in self.ranks:
            rank.now = time

    def _run_wave(self):
        passes = 0
        while True:
            self._run_pass()
            if (passes := passes + 1) == 1 or passes % SYNC_INTERVAL == 0:
                self._meet(max(rank.now for rank in self.ranks) + 200_000)
                if not any(rank.running or rank.waiting for rank in self.ranks):
                    return

    def _run_pass(self):
        ranks = self.ranks
        for rank in ranks:
            rank.read_requests()
            rank.schedule()
            rank.now += 100_000 + round(self.slow_host_ms(rank.index, rank.now / SECOND - 1) * MS)
        synced, tokens = max(rank.now for rank in ranks) + 200_000, [rank.tokens for rank in ranks]
        decodes = [rank.decode_tokens for rank in ranks] if self.tells_decodes else ()
        launch = MS * (30 if max(tokens) > LARGEST_GRAPH else 3 if any(rank.prefills for rank in ranks) else 1)
        noise, start = self._chance.gauss(1, 0.02) * SECOND, max(self._free, synced + 100_000)
        healthy = {rank: self._seconds(rank.batch) * noise for rank in ranks}
        slowest = max(time * self.slow_device(rank.index, start / SECOND - 1) for rank, time in healthy.items())
        self._free = max(start + round(slowest), synced + launch + 100_000)
        if any(rank.prefills for rank in ranks):
            self._note_truth(max(ranks, key=healthy.get), self._free - start)
        for rank in ranks:
            entered, rank.now = rank.now, synced + self._chance.randrange(50_000)
            rank.record(events.RanksSynced(rank.key, rank.number * bool(rank.batch), entered, tokens, decodes))
            rank.now += launch
            if rank.batch:
                self.true_loss[rank.index, any(each.prefills for each in ranks)] += slowest - max(healthy.values())
                rank.finish_launch(self._free)

    def _seconds(self, batch):
        return self.curve.seconds([(count, job.computed) for job, count in batch.items()] or [(1, 0)])

    def _note_truth(self, pacer, took):
        """What the pass cost each decoding request, over a pass in which no rank had a prefill."""
        decoding = [{job: n for job, n in rank.batch.items() if job.id not in rank.prefills} for rank in self.ranks]
        added = max(0, took - max(map(self._seconds, decoding)) * SECOND)
        for job in (job for batch in decoding for job in batch):
            self.true_interference[job.id] += added
            for id, count in pacer.prefills.items():
                self.true_blame[job.id, id, pacer.index] += added * count / sum(pacer.prefills.values())


def telemetry_of(records):
    """What a reporter sends that reads only these records, as one does on a host with some of the ranks."""
    reporter, ticked = InMemoryReporter(Settings()), records[0].time
    for record in records:
        reporter.exporter.feed([record])
        if record.time - ticked > 200 * MS:
            reporter.exporter.tick(ticked := record.time)
    reporter.exporter.close(ticked + 10 * SECOND)
    reporter.export_to(telemetry := Telemetry())
    soundness.check_schema(telemetry)
    assert telemetry.total("dropped", {"dropped.reason": "error"}) == 0
    return telemetry
