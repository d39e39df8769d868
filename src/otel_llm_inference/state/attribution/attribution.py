"""Splits each step's time by what it went to, charges those who delayed others, and keeps each request's account."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from otel_llm_inference.journal.events import RequestPreempted
from otel_llm_inference.state.attribution.admission import BATCH_SLOTS, KV_BLOCKS, OTHER, TOKEN_BUDGET
from otel_llm_inference.state.attribution.blame import Blame, Culprit
from otel_llm_inference.state.attribution.timeline import Timeline
from otel_llm_inference.state.requests import account
from otel_llm_inference.state.requests.account import INTERFERENCE, LORA, PREEMPTED, QUEUED, RUNNING, Account, Stretch
from otel_llm_inference.state.requests.request import PREFILL, QUEUE, Phase
from otel_llm_inference.state.slowdowns.detector import PAUSE_NS, Verdict

if TYPE_CHECKING:
    from otel_llm_inference.state.engine import Engine
    from otel_llm_inference.state.requests.request import Request
    from otel_llm_inference.state.steps.step import Step

MAX_STRETCHES = 32  # before the oldest is settled
_NOTHING = (0,) * len(account.COLUMNS)


class _Interval(Struct, gc=False):
    start: int
    end: int
    reason: str  # why others had no room
    compiling: int = 0
    lost: int = 0
    prefill_share: float = 0
    members: int = 0
    is_rest: bool = False

    def amounts(self, is_slowdown: bool) -> Sequence[float]:
        if self.reason == OTHER and not (
            self.members or self.compiling or self.lost or self.prefill_share or self.is_rest
        ):
            return ()
        amounts: list[float] = [*_NOTHING]
        lost = self.lost if is_slowdown else 0
        rest = self.end - self.start - self.compiling - lost
        amounts[account.COMPILE], amounts[account.SLOWDOWN] = self.compiling, lost
        amounts[account.RESTING] = rest if self.is_rest else 0
        added = amounts[account.ADDED] = rest * self.prefill_share
        amounts[account.PER_MEMBER] = (rest - added) / self.members if self.members else 0
        if self.reason == OTHER:
            amounts[account.ADDED_IF_OPEN] = added
        else:
            amounts[account.COLUMN_OF[self.reason]] = rest
        return amounts


class Accounts:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._timeline = Timeline(len(account.COLUMNS), self._boundaries)
        self._in_batch = Blame()
        self._in_queue = {each: Blame() for each in (KV_BLOCKS, BATCH_SLOTS, TOKEN_BUDGET, INTERFERENCE, LORA)}
        self._admitted: dict[int, list[Account]] = {}  # by step
        self._unconfirmed: list[_Interval] = []  # since steps turned slow, while too few have been to be sure
        self._prefilling: dict[int, dict[Account, int]] = {}  # tokens, by step in flight
        self._leaving: list[Account] = []  # ended, with a prefill of theirs still in flight, or blocks still held
        self._undecided: Step | None = None
        self._is_starved = False

    def open(self, request: Request, time: int) -> None:
        """It is on its way to this engine's queue, or in it."""
        request.account = Account(Culprit(request.id, request.tenant, time))
        self._wait(request.account, QUEUED, request.sent or time)

    def admitted(self, request: Request, step: int, tokens_again: int, time: int) -> None:
        if (own := request.account) is not None:
            own.culprit.prompt_tokens = request.prompt_tokens
            own.stretches.append(Stretch(RUNNING, time, tokens_again=tokens_again))
            self._admitted.setdefault(step, []).append(own)
            if len(own.stretches) > MAX_STRETCHES:
                own.settle(own.stretches.pop(0), own.stretches[0].start, self._timeline, request.holds)

    def preempted(self, request: Request, time: int) -> None:
        """Unless it lost its blocks to others, it waits for whatever a new request would."""
        cause = request.phase.cause
        is_for_memory = isinstance(cause, RequestPreempted) and cause.cause == "memory"
        if (own := request.account) is not None and own.stretches:
            self._end_stretches(own)
            self._wait(own, PREEMPTED if is_for_memory else QUEUED, max(time, own.stretches[-1].start))

    def parked(self, request: Request, time: int) -> None:
        request.enter(Phase(QUEUE, time))
        self.preempted(request, time)
        self.room_changed(time)

    def unparked(self, request: Request, time: int) -> None:
        """Its next chunk is in the step that has just been scheduled."""
        request.enter(Phase(PREFILL, time))
        ran = [each for each in request.account.stretches if each.kind == RUNNING] if request.account else []
        again = max(0, ran[-1].tokens_again - ran[-1].prefill_tokens) if ran else 0
        self.admitted(request, self._engine.steps.number, again, time)
        self.room_changed(time)

    def rested(self, start: int, end: int) -> None:
        """The engine was paused, with requests in its batch."""
        if end - start < PAUSE_NS:  # as between a request's end and its leaving the batch
            return
        self._add(_Interval(self._timeline.end, start, OTHER), is_slowdown=False)
        self._add(_Interval(self._timeline.end, end, OTHER, is_rest=True), is_slowdown=False)

    def finished(self, request: Request, time: int) -> None:
        self._add_starved(time)
        if (own := request.account) is not None and own.culprit.until is None:
            self._end_stretches(own)
            own.culprit.until = time
            self._leaving.append(own)
            self._let_go(time)

    def _let_go(self, time: int) -> None:
        leaving, self._leaving = self._leaving, []
        for own in leaving:
            if self._engine.cache.has_blocks(own.culprit.id) or (self._prefilling and self._is_prefilling(own)):
                self._leaving.append(own)
                continue
            own.culprit.until = max(own.culprit.until or 0, time)
            for blame in self._in_batch, *self._in_queue.values():
                blame.forget(own.culprit)

    def _is_prefilling(self, own: Account) -> bool:
        return any(own in each for each in self._prefilling.values())

    def scheduled(self, step: Step) -> None:
        self._add_starved(step.time)
        self._is_starved, self._undecided = False, step
        self.room_changed(step.time)
        if prefills := step.scheduled.prefills:
            find = self._engine.requests.get
            self._prefilling[step.number] = {
                it.account: n for id, n in prefills.items() if (it := find(id)) and it.account
            }
            if len(self._prefilling) > 1:
                for number in self._prefilling.keys() - self._engine.steps.in_flight.keys():  # those that failed
                    del self._prefilling[number]

    def room_changed(self, time: int) -> None:
        """The pool and the queues as a step leaves them follow it in the same record."""
        if (step := self._undecided) is not None and step.time == time:
            step.blocked_by = self._engine.admission.reason(step.number, step.tokens)

    def nothing_scheduled(self, time: int) -> None:
        self._add(_Interval(self._timeline.end, time, OTHER), is_slowdown=False)
        self._is_starved = True

    def tick(self, time: int) -> None:
        self._add_starved(time)
        if not self._engine.open_requests.by_id:
            self._admitted.clear()
            self._prefilling.clear()
            self._let_go(time)
            for blame in self._in_batch, *self._in_queue.values():
                blame.forget_ended()

    def _add_starved(self, time: int) -> None:
        if self._is_starved and time > self._timeline.end:
            reason = self._engine.admission.reason(-1, 0)
            self._charge_queue(reason, time - self._timeline.end, {}, 0, ())
            self._add(_Interval(self._timeline.end, time, reason), is_slowdown=False)
            self._is_starved = self._engine.has_queued_work

    def completed(self, step: Step, verdict: Verdict) -> None:
        timeline, end = self._timeline, verdict.end
        start = min(max(verdict.since, timeline.end), end)
        if start > timeline.end:
            self._add(_Interval(timeline.end, start, OTHER), is_slowdown=False)
        for number in [number for number in self._admitted if number <= step.number] if self._admitted else ():
            for own in self._admitted.pop(number):
                self._begin_running(own, start)
        compiling = lost = 0
        if verdict.compiling or verdict.lost:
            compiling = min(verdict.compiling, end - start)
            lost = max(0, min(verdict.lost, end - start) - compiling)
        rest = end - start - compiling - lost
        share = self._prefill_share(step, rest) if step.workload.prefill_tokens and rest > 0 else 0
        prefills: Mapping[Culprit, float] = {}
        if self._prefilling:
            # Time that is not part of a slowdown stays in the step, and so in its own prefills.
            prefills = self._note_prefills(step, (rest + lost * (not verdict.is_confirmed)) * share, end)
            queues = self._engine.queues
            delayed = queues.running if queues and step.scheduled.is_aside else 0
            self._in_batch.charge(prefills, rest * share, max(delayed, len(step.requests)) - 1)
        self._charge_queue(step.blocked_by, rest, prefills, share, step.requests)
        interval = _Interval(start, end, step.blocked_by, compiling, lost, share, len(step.requests))
        if verdict.is_confirmed and self._unconfirmed:
            timeline.take_back(len(self._unconfirmed))
            for each in self._unconfirmed:
                timeline.add(each.end, each.amounts(is_slowdown=True))
        if not verdict.is_suspected:
            self._unconfirmed = []
        self._add(interval, verdict.is_confirmed, verdict.is_suspected)
        if self._leaving:
            self._let_go(end)

    def gap(self) -> None:
        self._admitted.clear()
        self._is_starved = False

    def close(self, request: Request, end: int) -> None:
        """Its parts then add up to the time from its arrival until `end`."""
        if (own := request.account) is None or not own.stretches:
            return
        self.finished(request, end)
        stretches, own.stretches = own.stretches, []
        left = max(request.arrival, min(request.finished_at or end, end))
        if request.phase.name == "prefill":  # it ended before its first token
            stretches[-1].prefill_end = left
        stuck = self._stuck_since(left) if request.finished_at is None else left
        for at, stretch in enumerate(stretches, 1):
            until = min(stretches[at].start, stuck) if at < len(stretches) else stuck
            own.settle(stretch, max(stretch.start, until), self._timeline, request.holds)
        if (stuck := max(stuck, stretches[0].start)) < left:
            compiling = sum(max(0, b - max(a, stuck)) for wait in request.compile_waits for a, b in wait.until(left))
            own.add("compile", min(compiling, left - stuck))
            own.add("slowdown", left - stuck - compiling)
        outside = end - request.arrival - sum(own.parts.values())
        if not (request.received and request.received.is_served):  # its engine takes it from a queue that is not seen
            own.add(
                "server",
                prepared := min(outside, sum(request.received.preparation.values())) if request.received else 0,
            )
            own.add("queue.other", outside - prepared)
        else:
            own.add("server", outside)

    def _boundaries(self) -> Iterator[int]:
        for request in self._engine.open_requests.by_id.values():
            if request.engine is self._engine and request.account is not None:
                yield from (time for each in request.account.stretches for time in (each.start, each.prefill_end))
                yield from (*(time for time, _ in request.holds), request.finished_at or 0, request.end or 0)

    def _stuck_since(self, end: int) -> int:
        """For a request that ends in a step which never does."""
        step = next(iter(self._engine.steps.in_flight.values()), None) or self._engine.steps.last
        if step is None or step.is_complete:
            return end
        expected = self._engine.slowdowns.pace.expect(step.workload)
        due = max(step.time, self._timeline.end) + (expected.longest if expected else end)
        return due if end - due >= PAUSE_NS else end

    def _add(self, interval: _Interval, is_slowdown: bool, is_suspected: bool = False) -> None:
        if interval.end > self._timeline.end:
            self._timeline.add(interval.end, interval.amounts(is_slowdown))
            if is_suspected or self._unconfirmed:
                self._unconfirmed = [*self._unconfirmed[-256:], interval]

    def _wait(self, own: Account, kind: str, start: int) -> None:
        waiting = self._engine.admission.waiting
        own.stretches.append(Stretch(kind, start, {name: each.mark(waiting) for name, each in self._in_queue.items()}))

    def _begin_running(self, own: Account, start: int) -> None:
        """Its wait lasts until its first step can start, which is well after it was scheduled if another is running."""
        if len(own.stretches) > 1 and (running := own.stretches[-1]).kind == RUNNING and own.culprit.until is None:
            self._end_stretches(own)
            running.start, running.marks = max(running.start, start), {INTERFERENCE: self._in_batch.mark()}

    def _end_stretches(self, own: Account) -> None:
        for stretch in own.stretches[-2:]:
            for name, mark in stretch.marks.items():
                blame = self._in_batch if stretch.kind == RUNNING else self._in_queue[name]
                if blame.total != mark.total and (shares := blame.since(mark, stretch.start, own.culprit)):
                    stretch.shares[name] = shares
            stretch.marks = {}

    def _prefill_share(self, step: Step, nanoseconds: int) -> float:
        """Of the step's time: all beyond what its batch takes without prefills."""
        prefill, decode = step.workload.prefill_tokens, step.workload.decode_tokens
        if step.scheduled.is_aside:  # any others stood still for all of it
            return float(len(self._engine.open_requests.by_id) > 1)
        without = self._engine.slowdowns.without_prefills(step.workload)
        return prefill / (prefill + decode) if without is None else max(0, 1 - without / nanoseconds)

    def _note_prefills(self, step: Step, added: float, end: int) -> dict[Culprit, float]:
        weights: dict[Culprit, float] = {}
        for own, tokens in self._prefilling.pop(step.number, {}).items():
            weights[own.culprit] = tokens
            for stretch in reversed(own.stretches):
                if stretch.kind == RUNNING:
                    stretch.prefill_end, stretch.prefill_tokens = end, stretch.prefill_tokens + tokens
                    stretch.own_prefill += added * tokens / (step.workload.prefill_tokens or 1)
                    break
        return weights

    def _charge_queue(
        self, reason: str, nanoseconds: int, prefills: Mapping[Culprit, float], share: float, batch: tuple[str, ...]
    ) -> None:
        engine, admission = self._engine, self._engine.admission
        if len(engine.open_requests.by_id) <= len(batch):
            return
        if LORA in admission.held.values():
            adapted = (id for id in batch if (it := engine.requests.get(id)) and it.received and it.received.lora)
            self._in_queue[LORA].charge(self._weights(dict.fromkeys(adapted, 1)), nanoseconds, len(admission.held))
        if reason == OTHER:
            self._in_queue[INTERFERENCE].charge(prefills, nanoseconds * share, admission.waiting)
            return
        if reason == KV_BLOCKS:
            held = engine.cache.own_blocks()
            for id in admission.parked:
                held.pop(id, None)
            weights = self._weights(held)
        else:
            weights = self._weights(dict.fromkeys(batch, 1))
        if reason == TOKEN_BUDGET:
            weights |= prefills
        self._in_queue[reason].charge(weights, nanoseconds, admission.waiting)

    def _weights(self, by_id: Mapping[str, float]) -> dict[Culprit, float]:
        find, retained = self._engine.requests.get, self._engine.cache.retained
        found = ((retained[id].request if id in retained else find(id), weight) for id, weight in by_id.items())
        return {it.account.culprit: weight for it, weight in found if it and it.account}
