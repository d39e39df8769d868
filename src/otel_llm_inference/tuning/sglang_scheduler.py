"""SGLang's scheduler, in virtual time."""

from collections import deque
from itertools import islice

from otel_llm_inference.state.attribution.admission import BATCH_SLOTS, KV_BLOCKS, TOKEN_BUDGET
from otel_llm_inference.state.steps.workload import Workload
from otel_llm_inference.tuning.decoding import add_chunk
from otel_llm_inference.tuning.device import Device
from otel_llm_inference.tuning.inputs import Scenario
from otel_llm_inference.tuning.pool import contents_of
from otel_llm_inference.tuning.radix_tree import RadixTree
from otel_llm_inference.tuning.scheduler import Scheduler
from otel_llm_inference.tuning.sglang_admission import Req, Room

# The share of their most tokens that running requests are expected to generate falls from the first to the least.
FIRST_RATIO, LEAST_OF_FIRST, DECAY_STEPS = 0.7, 0.14, 600
STEPS_AFTER_RETRACTION = 20  # that a retraction makes room for
REFRESH_ATTEMPTS, REFRESHED_REQUESTS = 32, 128


class SglangScheduler(Scheduler):
    """A step prefills if it can, and otherwise decodes. Only decode steps are numbered."""

    _seqs: list[Req]
    _waiting: deque[Req]

    def __init__(self, scenario: Scenario, device: Device) -> None:
        super().__init__(scenario, device)
        jobs, limits = scenario.jobs, scenario.limits
        if limits.draft_tokens or limits.has_priorities:
            raise ValueError("A replay does not model SGLang's speculative decoding or its priorities.")
        self._tree, contents = RadixTree(limits.blocks), contents_of(jobs, limits.block_size)
        self._seqs = [Req(index, job, contents[index], limits, self._tree.root) for index, job in enumerate(jobs)]
        if unfit := [req for req in self._seqs if req.most < req.job.output_tokens]:
            raise self._too_long(unfit[0].job)
        self._waiting = deque()
        self._running: dict[Req, None] = {}
        self._chunked: Req | None = None  # the one whose prefill is half done
        self._is_full = False  # no admission is tried until a request leaves
        self._follows_prefill = False
        self._step = 1
        self._admissions = self._attempts = self._bound = 0
        self._ratio = self._first_ratio = min(1, FIRST_RATIO * limits.conservativeness)
        # Of the step in flight:
        self._is_decoding = self._is_prefilling = False
        self._prefilled: dict[Req, None] = {}
        self._ending: list[Req] = []

    def _arrive(self, index: int, turn: int) -> None:
        self._waiting.append(self._seqs[index])

    def _take_turn(self, now: float, next_arrival: float) -> float:
        device = self._device
        may_admit = self._chunked or (self._waiting and not self._is_full)
        if may_admit and (chunks := self._admit()):
            self._prefill(now, chunks)
        elif not (self._decoding.rows and self._decode(now, next_arrival)):
            if self._is_decoding or self._is_prefilling:
                self._complete(device.end)
                return max(now, device.end)
            if stuck := self._chunked or (self._waiting and self._waiting[0]):
                raise self._too_long(stuck.job)
            self._ratio, self._reason = self._first_ratio, None
            return next_arrival
        if not self._limits.is_async:
            self._complete(device.end)
        if self._chunked and self._follows_prefill:  # with no wait for its result
            self._cache(self._chunked, self._chunked.computed)
        return max(now, device.end_before) if self._limits.is_async else device.end

    def _outputs(self, req: Req) -> int:
        """Those that the scheduler has seen."""
        if not req.since:
            return req.outputs
        return req.outputs + 1 + self._step - req.since - (self._is_decoding or req in self._prefilled)

    def _admit(self) -> dict[Req, int]:
        """Return each request's tokens in a prefill step."""
        limits, waiting, left = self._limits, self._waiting, self._limits.budget
        room = Room(self._tree, limits.block_size, self._running, self._bound, self._ratio, self._outputs)
        chunks: dict[Req, int] = {}
        if waiting and limits.caches_prefixes and (self._chunked or len(self._running) < limits.slots):
            self._refresh_prefixes()
        if req := self._chunked:
            if (tokens := room.at_most(min(left, req.base - req.computed))) <= 0:
                self._reason = KV_BLOCKS
                return chunks
            left -= self._add(req, tokens, chunks, room)
        while waiting:
            if left <= 0 and room.has_more_than(0):
                self._reason = TOKEN_BUDGET
                return chunks
            if self._is_full:
                return chunks
            if len(self._running) + len(chunks) >= limits.slots:
                self._reason, self._is_full = BATCH_SLOTS, True
                return chunks
            if not (tokens := self._try(waiting[0], left, chunks, room)):
                return chunks
            left -= self._add(waiting.popleft(), tokens, chunks, room)
            if not room.has_more_than(0):
                self._reason, self._is_full = KV_BLOCKS, True
        self._reason = None
        return chunks

    def _refresh_prefixes(self) -> None:
        """Now and then the queue's cached prefixes count as used, so that its head's are the last to be evicted."""
        if self._attempts % REFRESH_ATTEMPTS == 0:
            for req in reversed([*islice(self._waiting, REFRESHED_REQUESTS)]):
                self._tree.match(req.content, req.base // self._limits.block_size)
        self._attempts += 1

    def _try(self, req: Req, left: int, chunks: dict[Req, int], room: Room) -> int:
        """Return its tokens in the step, or 0 if it has to wait."""
        limits, tree, page = self._limits, self._tree, self._limits.block_size
        hit = 0
        if limits.caches_prefixes:
            req.node = tree.match(req.content, (req.base - 1) // page)
            hit = req.hit(req.node.end, page)
        tree.lock(req.node)
        tokens, warm = req.base - hit * page, (hit - req.node.end) * page
        unscheduled = self._chunked.base - self._chunked.computed - chunks[self._chunked] if self._chunked else 0
        if not room.admits(req, tokens + warm, [*chunks] if req.job.ignores_eos else (), unscheduled):
            self._reason, self._is_full, tokens = KV_BLOCKS, bool(chunks or self._running), 0
        elif not limits.splits_prompts:
            if chunks and room.paged(tokens) >= left:
                self._reason, tokens = TOKEN_BUDGET, 0
        elif room.paged(tokens) > left:
            self._reason, tokens = TOKEN_BUDGET, 0 if self._chunked else left // page * page
        if not tokens:
            tree.unlock(req.node)
            return 0
        tree.take(warm // page)
        req.computed, req.blocks = hit * page, hit
        if not req.was_admitted:
            self._results.cached_tokens += req.computed
        req.order = self._admissions = self._admissions + 1
        req.was_admitted = True
        return tokens

    def _add(self, req: Req, tokens: int, chunks: dict[Req, int], room: Room) -> int:
        """Return how much of the token budget it takes."""
        chunks[req], is_whole = tokens, req.computed + tokens == req.base
        if req is self._chunked or not is_whole:
            self._chunked = None if is_whole else req
        room.add(tokens, req.guess * is_whole)
        return room.paged(tokens)

    def _prefill(self, now: float, chunks: dict[Req, int]) -> None:
        tree, page, work = self._tree, self._limits.block_size, Workload(0, 0, 0, 0)
        tree.make_room(-(-sum(chunks.values()) // page) + len(chunks) * (page > 1))
        for req, tokens in chunks.items():
            add_chunk(work, req, tokens)
            tree.take(new := -(-req.computed // page) - req.blocks)
            req.blocks += new
        self._is_full &= bool(self._running) and not self._chunked
        self._results.held(len(self._running) + len(chunks), self._limits.blocks - tree.free)
        before = self._device.end
        self._device.run(now, work)
        self._complete(before)
        self._is_prefilling = self._follows_prefill = True
        self._prefilled = {req: None for req in chunks if req is not self._chunked}
        for req in self._prefilled:
            self._running[req] = None
            self._bound += req.bound
            self._decoding.join(req, self._step)
        self._note_ends()

    def _decode(self, now: float, next_arrival: float) -> bool:
        """Return whether a step ran."""
        device, decoding, tree, most = self._device, self._decoding, self._tree, 1
        spare = tree.free - decoding.blocks_for(self._step + 1)
        if is_short := spare < 0:
            if any(not req.is_decoding for req in self._ending):
                return False  # it waits for their pages
            self._retract()
        elif self._is_steady and self._may_repeat(next_arrival):
            most = decoding.steps_within(self._step + 1, spare)
        before = device.end
        steps = device.run(now, decoding.work(self._step + 1), most, decoding.growth, next_arrival)
        tree.take(decoding.blocks_for(self._step + 1, steps - 1))
        self._step += steps
        tree.make_room(decoding.rows)  # as if each needed a page
        tree.take(decoding.blocks_for(self._step))
        if not is_short:
            least = self._first_ratio * LEAST_OF_FIRST
            self._ratio = max(least, self._ratio - steps * (self._first_ratio - least) / DECAY_STEPS)
        self._results.held(len(self._running) + bool(self._chunked), self._limits.blocks - tree.free)
        self._complete(before)
        if steps > 1:
            self._results.decoded(device.end_before, steps - 1)
        self._is_decoding, self._follows_prefill = True, False
        self._note_ends()
        return True

    @property
    def _is_steady(self) -> bool:
        """Whether the next steps would try no admission. The first after a prefill has longer gaps than they do."""
        return not (self._ending or self._chunked or self._follows_prefill or (self._waiting and not self._is_full))

    def _retract(self) -> None:
        """Those with the fewest outputs go to the back of the queue, and lose the token that is in flight."""
        outputs = {req: self._outputs(req) for req in self._running}
        staying = sorted(outputs, key=lambda req: (-outputs[req], req.job.prompt_tokens))
        while self._decoding.blocks_for(self._step + 1) > self._tree.free:
            if len(staying) == 1:
                raise ValueError("The KV cache is so small that SGLang would abort a request for lack of memory.")
            req = staying.pop()
            if req in self._prefilled:
                del self._prefilled[req]
            else:
                self._results.interrupted(req)
            if req in self._ending:
                self._ending.remove(req)
            self._release(req)
            self._tree.make_room(-(-len(staying) * STEPS_AFTER_RETRACTION // self._limits.block_size))
            req.restart(outputs[req])
            self._waiting.append(req)
            self._results.preemptions += 1
        expected = sum([outputs[req] + STEPS_AFTER_RETRACTION for req in staying])
        self._ratio, self._reason = min(1, expected / (sum([req.most for req in staying]) + 1)), KV_BLOCKS

    def _note_ends(self) -> None:
        self._ending = [self._seqs[seq.index] for seq in self._decoding.ending_in(self._step)]

    def _complete(self, now: float) -> None:
        """Process the result of the step in flight, if there is one."""
        if self._is_decoding:
            self._results.decoded(now)
        for req in self._prefilled:
            self._results.prefilled(req, now)
            if req in self._ending:
                self._ending.remove(req)
                self._end(req)
            else:
                self._cache(req, req.base)
        for req in self._ending:
            self._end(req)
        self._is_decoding = self._is_prefilling = False
        self._prefilled, self._ending = {}, []

    def _end(self, req: Req) -> None:
        self._results.ended(req)
        job = req.job
        tokens = job.prompt_tokens + job.output_tokens - 1
        self._cache(req, min(tokens + req.is_decoding, req.base + self._step - req.since))
        if self._limits.caches_prefixes:  # its output can then be evicted without its prompt
            self._tree.match(req.content, job.prompt_tokens // self._limits.block_size)
        self._release(req)

    def _cache(self, req: Req, tokens: int) -> None:
        if self._limits.caches_prefixes:
            req.node = self._tree.insert(req.content, tokens // self._limits.block_size, req.node)

    def _release(self, req: Req) -> None:
        if req.is_decoding:
            self._decoding.leave(req, self._step)
        self._tree.release(req.blocks_in(self._step) - req.node.end)
        self._tree.unlock(req.node)
        del self._running[req]
        self._bound -= req.bound
        req.order, req.node, self._is_full = 0, self._tree.root, False
