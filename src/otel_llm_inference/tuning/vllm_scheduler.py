"""vLLM V1's scheduler, in virtual time."""

from heapq import heappop, heappush

from otel_llm_inference.state.attribution.admission import BATCH_SLOTS, KV_BLOCKS, TOKEN_BUDGET
from otel_llm_inference.state.steps.workload import Workload
from otel_llm_inference.tuning.decoding import Seq, add_chunk
from otel_llm_inference.tuning.device import Device
from otel_llm_inference.tuning.inputs import Scenario
from otel_llm_inference.tuning.pool import Pool, Run, contents_of
from otel_llm_inference.tuning.scheduler import Scheduler


class VllmScheduler(Scheduler):
    """Each step goes on with the running sequences, and admits waiting ones with the tokens that are left."""

    _waiting: list[tuple[int, int, Seq]]  # a heap

    def __init__(self, scenario: Scenario, device: Device) -> None:
        super().__init__(scenario, device)
        jobs, limits = scenario.jobs, scenario.limits
        longest = limits.blocks * limits.block_size + 1 - limits.draft_tokens - self._decoding.lookahead
        for job in jobs:
            if job.prompt_tokens + job.output_tokens > longest:
                raise self._too_long(job)
        self._pool, contents = Pool(limits.blocks, len(jobs)), contents_of(jobs, limits.block_size)
        self._seqs = [Seq(index, job, contents[index], limits.draft_tokens) for index, job in enumerate(jobs)]
        self._waiting = []
        self._running: dict[Seq, None] = {}  # in the order of admission
        self._prefilling: list[Seq] = []
        self._ending: list[Seq] = []  # their last step is in flight
        self._admissions = self._completed = 0
        self._turn: dict[Seq, int] = {}  # for priorities, each one's place among the arrivals
        # Of the step that is being scheduled:
        self._chunks: dict[Seq, int] = {}
        self._padding: dict[Seq, int] = {}
        self._left = self._longest_chunk = 0
        self._continues_prefill = False

    def _arrive(self, index: int, turn: int) -> None:
        self._turn[seq := self._seqs[index]] = turn
        heappush(self._waiting, (seq.job.priority if self._limits.has_priorities else 0, turn, seq))

    def _take_turn(self, now: float, next_arrival: float) -> float:
        preemptions = self._results.preemptions
        self._reason = self._schedule()
        has_preempted = self._results.preemptions > preemptions
        if self._chunks or self._decoding.rows:
            is_alone = has_preempted or self._chunks or self._ending or not self._may_repeat(next_arrival)
            return self._execute(now, next_arrival, 1 if is_alone else self._steps_alike())
        if has_preempted or self._completed < self._device.steps:
            return self._complete_all(now)
        if self._waiting:
            raise self._why_stuck(self._waiting[0][2])
        return next_arrival

    def _schedule(self) -> str | None:
        """Return why the next in the queue was not admitted."""
        limits, decoding, step = self._limits, self._decoding, self._device.steps + 1
        self._chunks, self._left = {}, limits.budget - decoding.rows * decoding.width
        is_limited = limits.chunk and limits.splits_prompts and len(self._running) + len(self._waiting) > 1
        self._longest_chunk = limits.chunk if is_limited else limits.budget
        needed = decoding.blocks_for(step)
        if self._prefilling or needed > self._pool.free:
            preemptions = self._results.preemptions
            self._go_on(step, needed)
            if self._results.preemptions > preemptions:
                return KV_BLOCKS
        elif needed:
            self._pool.take(needed)
        self._continues_prefill = bool(self._chunks)
        while self._waiting:
            if len(self._running) >= limits.slots:
                return BATCH_SLOTS
            if reason := TOKEN_BUDGET if self._left <= 0 else self._admit(self._waiting[0][2]):
                return reason
        return None

    def _go_on(self, step: int, needed: int) -> None:
        """Give blocks to the running sequences. Their order matters only if there are too few."""
        pool, askers = self._pool, self._prefilling
        if needed + sum([self._blocks_for(seq, self._longest_chunk) for seq in askers]) <= pool.free:
            pool.take(needed)
        else:
            askers = [seq for seq in self._running if not seq.since or step in seq.growth]
        for seq in askers:
            if not seq.order:
                continue
            if seq.since:
                if self._make_room(seq, blocks := seq.growth.count(step), step):
                    pool.take(blocks)
                continue
            tokens = min(seq.base - seq.computed, self._longest_chunk, self._left)
            if tokens > 0 and self._make_room(seq, self._blocks_for(seq, tokens), step):
                self._cache_authors(seq)
                self._add_chunk(seq, tokens)

    def _blocks_for(self, seq: Seq, tokens: int, padding: int = 0) -> int:
        reach = min(seq.base, seq.computed + tokens) + padding + self._decoding.lookahead
        return -(-reach // self._limits.block_size) - seq.blocks

    def _add_chunk(self, seq: Seq, tokens: int, padding: int = 0) -> None:
        self._pool.take(blocks := self._blocks_for(seq, tokens, padding))
        seq.blocks += blocks
        self._chunks[seq] = tokens
        self._left -= tokens + padding
        if padding:
            self._padding[seq] = padding
        if self._limits.caches_prefixes:  # at once, so that a later request of the same step can find them
            self._pool.cache(seq, (seq.computed + tokens) // self._limits.block_size)

    def _make_room(self, seq: Seq, blocks: int, step: int) -> bool:
        """Return whether it is still running."""
        while blocks > self._pool.free:
            if self._limits.has_priorities:
                victim = max(self._running, key=lambda each: (each.job.priority, self._turn[each]))
            else:
                victim = next(reversed(self._running))
            self._preempt(victim, step, victim.is_decoding and victim.order < seq.order)
            if victim is seq:
                return False
        return True

    def _preempt(self, seq: Seq, step: int, is_scheduled: bool) -> None:
        """The output of a step in flight still reaches its client."""
        results = self._results
        results.preemptions += 1
        self._left += self._decoding.width if seq.is_decoding else self._chunks.pop(seq, 0)
        self._release(seq, step - 1 + is_scheduled, is_scheduled)
        if seq in self._ending:
            self._ending.remove(seq)
            return
        if seq.since:
            results.interrupted(seq)
        else:
            self._prefilling = [each for each in self._prefilling if each is not seq]
        seq.restart(seq.outputs + seq.gained(step - 1))
        place = (seq.job.priority, self._turn[seq]) if self._limits.has_priorities else (0, -results.preemptions)
        heappush(self._waiting, (*place, seq))

    def _release(self, seq: Seq, last_step: int, is_scheduled: bool = False) -> None:
        if seq.is_decoding:
            self._decoding.leave(seq, last_step)
        self._cache_outputs(seq, is_scheduled)
        self._pool.release(seq, seq.blocks_in(last_step))
        del self._running[seq]
        seq.order = 0

    def _cache_outputs(self, seq: Seq, is_scheduled: bool) -> None:
        """Its newest token counts once a step that computes it has been scheduled."""
        if seq.since and self._limits.caches_prefixes:
            tokens = min(seq.base + seq.gained(self._completed), seq.job.prompt_tokens + seq.job.output_tokens)
            self._pool.cache(seq, (tokens - 1 + is_scheduled) // self._limits.block_size)

    def _cache_authors(self, seq: Seq) -> None:
        """Outputs are cached late, when another sequence could first tell: its prompt may go on as they do."""
        for index, _ in seq.content:
            if (author := self._seqs[index]).order:
                self._cache_outputs(author, author.is_decoding and not 0 < seq.order < author.order)

    def _admit(self, seq: Seq) -> str | None:
        """Return why it has to wait, if it does."""
        limits, pool, size = self._limits, self._pool, self._limits.block_size
        found: list[Run] = []
        held = revived = hit = 0
        if limits.caches_prefixes:
            self._cache_authors(seq)
            found, held, revived = pool.find(seq, (seq.base - 1) // size)
            hit = seq.hit(held, size)
        seq.computed, seq.blocks = hit * size, held
        tokens, padding = min(seq.base - seq.computed, self._longest_chunk), 0
        if limits.draft_tokens and seq.base - seq.computed == 1 and self._is_uniform(seq):
            padding = limits.draft_tokens
        if (padding or not limits.splits_prompts) and (seq.base - seq.computed + padding) > self._left:
            return TOKEN_BUDGET
        tokens = min(tokens, self._left)
        needed = self._blocks_for(seq, tokens, padding)
        if limits.reserves_prompts:
            needed = max(needed, -(-seq.base // size) - held)
        if needed + revived + (limits.spare_blocks if self._running else 0) > pool.free:
            return KV_BLOCKS
        heappop(self._waiting)
        pool.hold(seq, found, held, revived)
        if not seq.was_admitted:
            self._results.cached_tokens += seq.computed
        seq.order = self._admissions = self._admissions + 1
        self._running[seq], seq.was_admitted = None, True
        self._prefilling.append(seq)
        self._add_chunk(seq, tokens, padding)
        return None

    def _is_uniform(self, seq: Seq) -> bool:
        """Whether a prompt with one token left is given the width of a decode, so that the step fits a graph."""
        return not self._continues_prefill and (self._decoding.rows > 0 or seq.computed > 0)

    def _steps_alike(self) -> int:
        most, size = self._decoding.steps_within(self._device.steps + 1, self._pool.free), self._limits.block_size
        if self._reason not in (None, BATCH_SLOTS) and self._limits.caches_prefixes:
            # The next in the queue needs less once a running sequence fills a block that its prompt has too.
            for index, end in self._waiting[0][2].content:
                if (author := self._seqs[index]).is_decoding and author.cached < end:
                    lacks = size - (author.base + author.gained(self._completed)) % size
                    most = min(most, max(1, lacks // self._decoding.width))
        return most

    def _execute(self, now: float, next_arrival: float, most: int) -> float:
        device, decoding, results, is_async = self._device, self._decoding, self._results, self._limits.is_async
        work = decoding.work(step := device.steps + 1)
        if self._chunks:
            self._add_prefills(work)
        steps = device.run(now, work, most, decoding.growth, next_arrival)
        if steps > 1:
            self._pool.take(decoding.blocks_for(step + 1, steps - 1))
        results.decoded(device.end, steps)
        results.held(len(self._running), self._limits.blocks - self._pool.free)
        if self._chunks:
            self._end_prefills(step)
        if is_async:
            self._complete(device.steps - 1)
        self._ending = decoding.ending_in(device.steps)
        for seq in self._ending:
            results.ended(seq)
        return max(now, device.end_before) if is_async else self._complete_all(now)

    def _add_prefills(self, work: Workload) -> None:
        for seq, tokens in self._chunks.items():
            add_chunk(work, seq, tokens)
        if self._padding:
            work.decode_tokens += sum(self._padding.values())
            work.extras = (("draft_tokens", work.decode_tokens - self._decoding.rows),)

    def _end_prefills(self, step: int) -> None:
        for seq in self._chunks:
            if seq.computed == seq.base:
                self._prefilling.remove(seq)
                self._decoding.join(seq, step, self._padding.pop(seq, 0))
                self._results.prefilled(seq, self._device.end)

    def _complete(self, step: int) -> None:
        self._completed = step
        for seq in self._ending:
            self._release(seq, self._device.steps)
        self._ending = []

    def _complete_all(self, now: float) -> float:
        self._complete(self._device.steps)
        return max(now, self._device.end)

    def _why_stuck(self, seq: Seq) -> ValueError:
        limits = self._limits
        if not limits.splits_prompts and seq.base > limits.budget:
            return ValueError(f"A prefill of {seq.base:,} tokens cannot be split, and a step has {limits.budget:,}.")
        return self._too_long(seq.job)
