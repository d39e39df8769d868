"""Follows an engine's steps and requests, and keeps the timeline, the blame and each request's stretches up to date."""

from collections.abc import Iterator, Mapping

from otel_llm_inference.journal.events import RequestPreempted
from otel_llm_inference.state.attribution import added_work, parts
from otel_llm_inference.state.attribution.admission import OTHER, Admission
from otel_llm_inference.state.attribution.blame import INTERFERENCE
from otel_llm_inference.state.attribution.charges import Charges
from otel_llm_inference.state.attribution.other_ranks import OtherRanks
from otel_llm_inference.state.attribution.timeline import Interval, Timeline
from otel_llm_inference.state.kv_cache.cache import Cache
from otel_llm_inference.state.requests.account import PREEMPTED, QUEUED, RUNNING, Account, Stretch
from otel_llm_inference.state.requests.culprit import Culprit
from otel_llm_inference.state.requests.open_requests import OpenRequests
from otel_llm_inference.state.requests.request import PREFILL, QUEUE, Phase, Request
from otel_llm_inference.state.slowdowns.detector import PAUSE_NS, Detector, Verdict
from otel_llm_inference.state.steps.lockstep import Company
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.tracker import Steps

MAX_STRETCHES = 32  # before the oldest is settled


class Attribution:
    """The books of one engine's time.

    A step is booked once, on the timeline and against its culprits, however many requests it delays. A request notes
    only when each of its stretches began. When it closes, `parts` reads off what happened between those moments.
    """

    def __init__(
        self, open_requests: OpenRequests, steps: Steps, cache: Cache, admission: Admission, slowdowns: Detector
    ) -> None:
        self._open, self._steps, self._scheduler = open_requests.by_id, steps, steps.scheduler
        self._cache, self._admission, self._slowdowns = cache, admission, slowdowns
        self._timeline = Timeline()
        self._charges = charges = Charges(self._scheduler, cache, admission, slowdowns)
        self._roster = charges.roster
        self._other_ranks = OtherRanks(
            slowdowns, self._timeline, self._roster, charges.in_batch, charges.in_queue[INTERFERENCE]
        )
        self._admitted: dict[int, list[Request]] = {}  # by the step that admits them, until it completes
        self._prefilling: dict[int, dict[Account, str]] = {}  # with their requests' ids, by step in flight
        self._leaving: list[Account] = []  # ended, with a prefill of theirs still in flight, or blocks still held
        self._newest: Step | None = None
        self._is_starved = False  # requests wait, and the scheduler has found none that can run

    # A request's stretches

    def open(self, request: Request, time: int) -> None:
        """The request is on its way to this engine's queue, or in it."""
        request.account = Account(self._roster.enrol(request), [self._wait(QUEUED, request.sent or time)])

    def rerouted(self, request: Request, time: int) -> None:
        """It was on its way here, but another engine has got it."""
        if (account := request.account) is not None and not account.culprit.has_ended:
            account.culprit.call.sequences -= 1
            self._roster.leave(account.culprit.call, time)

    def admitted(self, request: Request, step: int, tokens_again: int, time: int) -> None:
        if (account := request.account) is not None:
            account.culprit.call.note_prompt(request.id, request.prompt_tokens)
            account.stretches.append(Stretch(RUNNING, time, tokens_again=tokens_again))
            self._admitted.setdefault(step, []).append(request)
            if len(account.stretches) > MAX_STRETCHES:
                oldest = account.stretches.pop(0)
                parts.settle(account, oldest, account.stretches[0].start, self._timeline, request.holds)

    def preempted(self, request: Request, time: int) -> None:
        """Unless it lost its blocks to others, it waits for whatever a new request would."""
        cause = request.phase.cause
        is_for_memory = isinstance(cause, RequestPreempted) and cause.cause == "memory"
        if (account := request.account) is not None and account.stretches:
            self._charges.take_shares(request, account)
            start = max(time, account.stretches[-1].start)
            account.stretches.append(self._wait(PREEMPTED if is_for_memory else QUEUED, start))

    def parked(self, request: Request, time: int) -> None:
        """Its prefill stands half done until there are blocks for more."""
        request.enter(Phase(QUEUE, time))
        self.preempted(request, time)
        self.room_changed(time)

    def unparked(self, request: Request, time: int) -> None:
        """Its next chunk is in the step that has just been scheduled."""
        request.enter(Phase(PREFILL, time))
        ran = [each for each in request.account.stretches if each.kind == RUNNING] if request.account else []
        again = max(0, ran[-1].tokens_again - ran[-1].prefill_tokens) if ran else 0
        self.admitted(request, self._steps.number, again, time)
        self.room_changed(time)

    def finished(self, request: Request, time: int) -> None:
        if self._is_starved:
            self._book_starved_time(time)
        if (account := request.account) is not None and not account.culprit.has_ended:
            self._charges.take_shares(request, account)
            account.culprit.has_ended = True
            self._leaving.append(account)
            self._retire_culprits(time)

    def close(self, request: Request, end: int) -> None:
        """Give the request its parts."""
        if (account := request.account) is not None and account.stretches:
            if self._is_starved or not account.culprit.has_ended:
                self.finished(request, end)
            left = max(request.arrival, min(request.finished_at or end, end))
            stuck = self._stuck_since(left) if request.finished_at is None else left
            parts.settle_all(request, account, self._timeline, left, stuck, end)

    def _wait(self, kind: str, start: int) -> Stretch:
        return Stretch(kind, start, self._charges.marks_for_waiting())

    def _begin_running(self, request: Request, account: Account, start: int) -> None:
        """Its wait lasts until its first step can start, which is well after it was scheduled if another is running."""
        stretches = account.stretches
        if len(stretches) > 1 and (running := stretches[-1]).kind == RUNNING and not account.culprit.has_ended:
            self._charges.take_shares(request, account)
            running.start, running.marks = max(running.start, start), self._charges.marks_for_running(request)

    def _retire_culprits(self, time: int) -> None:
        """A request that has ended can go on delaying others, by its blocks or by a prefill that is in flight."""
        leaving, self._leaving = self._leaving, []
        for account in leaving:
            culprit = account.culprit
            if self._cache.has_blocks(culprit.id) or (self._prefilling and self._is_prefilling(account)):
                self._leaving.append(account)
            else:
                self._roster.leave(culprit.call, time)

    def _is_prefilling(self, account: Account) -> bool:
        return any(account in each for each in self._prefilling.values())

    def _stuck_since(self, end: int) -> int:
        """For a request that ends in a step which never does, when that step was due. Otherwise `end`."""
        step = next(iter(self._steps.in_flight.values()), None) or self._steps.last
        if step is None or step.is_complete:
            return end
        expected = self._slowdowns.expect_of_ranks([step.workload, *step.peers])
        due = max(step.time, self._timeline.end) + (expected[1] if expected else end)
        return due if end - due >= PAUSE_NS else end

    # The engine's steps

    def scheduled(self, step: Step) -> None:
        self._book_starved_time(step.time)
        self._is_starved, self._newest = False, step
        self.room_changed(step.time)
        if prefills := step.scheduled.prefills:
            find = self._scheduler.requests.get
            self._prefilling[step.number] = {
                request.account: id for id in prefills if (request := find(id)) and request.account
            }
            for number in self._prefilling.keys() - self._steps.in_flight.keys():  # those that failed
                del self._prefilling[number]

    def room_changed(self, time: int) -> None:
        """The pool and queues as a step leaves them follow it in the same record, so its reason is decided again."""
        if (step := self._newest) is not None and step.time == time:
            step.blocked_by = self._admission.reason(step.number, step.tokens)

    def completed(self, step: Step, verdict: Verdict, company: Company | None = None) -> None:
        """Split the step's time into compile, slowdown, what prefills added, and the rest."""
        timeline, end = self._timeline, verdict.end
        if company is not None and company.sat_out:
            self._other_ranks.book_dummy_batches(company.sat_out, self._scheduler.requests.values())
        start = min(max(verdict.since, timeline.end), end)
        if start > timeline.end:
            timeline.add_between_steps(start)
        if self._admitted:
            self._start_admitted(step, start)
        compiling = lost = 0
        if verdict.compiling or verdict.lost:
            compiling = min(verdict.compiling, end - start)
            lost = max(0, min(verdict.lost, end - start) - compiling)
        rest = end - start - compiling - lost
        share = own_share = self._prefill_share(step, rest) if step.workload.prefill_tokens and rest > 0 else 0
        if company is not None:
            waiting = self._admission.waiting if step.blocked_by == OTHER else None
            share, own_share = self._other_ranks.book(step, company.shares, rest, waiting) or (share, share)
            self._other_ranks.retire(end)
        prefills: Mapping[Culprit, float] = {}
        prefill_tokens: Mapping[Culprit, float] = {}
        if self._prefilling and (prefilling := self._prefilling.pop(step.number, None)):
            prefill_tokens = {account.culprit: step.scheduled.prefills[id] for account, id in prefilling.items()}
            # Lost time that is not part of a slowdown stays in the step, and so in its own prefills.
            added = (rest + lost * (not verdict.is_confirmed)) * own_share
            prefills = self._book_own_prefills(step, prefilling, added, end)
            self._charges.for_batch(step, prefills, added)
        options = self._charges.for_options(step, rest * (1 - share)) if step.option_users else 0
        self._charge_for_queue(step.blocked_by, rest, prefill_tokens, prefills, own_share, step.requests)
        interval = Interval(start, end, step.blocked_by, compiling, lost, share, len(step.requests), False, options)
        timeline.add_step(interval, verdict.is_confirmed, verdict.is_suspected)
        if timeline.is_full:
            timeline.thin(self._moments_needed())
        if self._leaving:
            self._retire_culprits(end)

    def nothing_scheduled(self, time: int) -> None:
        self._timeline.add_between_steps(time)
        self._is_starved = True

    def rested(self, start: int, end: int) -> None:
        """The engine was paused, with requests in its batch."""
        if end - start >= PAUSE_NS:  # a shorter rest comes between a request's end and its leaving the batch
            self._timeline.add_between_steps(start)
            self._timeline.add_between_steps(end, is_rest=True)

    def tick(self, time: int) -> None:
        self._book_starved_time(time)
        if self._timeline.is_full:
            self._timeline.thin(self._moments_needed())
        if not self._open:
            self._admitted.clear()
            self._prefilling.clear()
            self._retire_culprits(time)
            self._other_ranks.retire(time)
            self._charges.forget_retired()

    def gap(self) -> None:
        self._admitted.clear()
        self._is_starved = False

    def _start_admitted(self, step: Step, start: int) -> None:
        for number in [number for number in self._admitted if number <= step.number]:
            for request in self._admitted.pop(number):
                if request.account is not None:
                    self._begin_running(request, request.account, start)

    def _prefill_share(self, step: Step, nanoseconds: int) -> float:
        """The share of the step's time that its batch would not have taken without prefills. This is an estimate."""
        if step.scheduled.is_aside:  # any others stood still for all of it
            return float(len(self._open) > 1)
        prefill, decode = step.workload.prefill_tokens, step.workload.decode_tokens
        without = self._slowdowns.without_prefills(step.workload)
        return prefill / (prefill + decode) if without is None else max(0, 1 - without / nanoseconds)

    def _book_own_prefills(
        self, step: Step, prefilling: Mapping[Account, str], added: float, end: int
    ) -> dict[Culprit, float]:
        """Share what prefills added to the step among them, and return each one's share."""
        shares: dict[Culprit, float] = {}
        by_request = added_work.by_chunks(step, self._slowdowns.cost, added)
        for account, id in prefilling.items():
            account.culprit.call.add_work(by_request[id])
            shares[account.culprit] = own = sum(by_request[id].values())
            for stretch in reversed(account.stretches):
                if stretch.kind == RUNNING:
                    stretch.prefill_end, stretch.own_prefill = end, stretch.own_prefill + own
                    stretch.prefill_tokens += step.scheduled.prefills[id]
                    break
        return shares

    def _book_starved_time(self, time: int) -> None:
        if self._is_starved and time > self._timeline.end:
            reason = self._admission.reason(-1, 0)
            self._charge_for_queue(reason, time - self._timeline.end, {}, {}, 0, ())
            self._timeline.add_between_steps(time, reason)
            self._is_starved = self._scheduler.has_queued_work

    def _moments_needed(self) -> Iterator[int]:
        for request in self._open.values():
            if request.engine == self._scheduler.engine and request.account is not None:
                yield from (time for each in request.account.stretches for time in (each.start, each.prefill_end))
                yield from (*(time for time, _ in request.holds), request.finished_at or 0, request.end or 0)

    def _charge_for_queue(
        self,
        reason: str,
        nanoseconds: int,
        prefill_tokens: Mapping[Culprit, float],
        prefills: Mapping[Culprit, float],
        share: float,
        batch: tuple[str, ...],
    ) -> None:
        if len(self._open) > len(batch):  # else nobody waits
            # With asynchronous scheduling, those that the next step admits have waited through this one too.
            waiting = self._admission.waiting + sum(map(len, self._admitted.values()))
            self._charges.for_queue(reason, nanoseconds, prefill_tokens, prefills, share, batch, waiting)
