"""Who is to blame for each of an engine's steps, and each victim's shares of that."""

from collections.abc import Mapping

from otel_llm_inference.state.attribution import added_work
from otel_llm_inference.state.attribution.admission import BATCH_SLOTS, KV_BLOCKS, OTHER, TOKEN_BUDGET, Admission
from otel_llm_inference.state.attribution.blame import INTERFERENCE, LORA, Blame
from otel_llm_inference.state.attribution.roster import Roster
from otel_llm_inference.state.attribution.slot_holders import SlotHolders
from otel_llm_inference.state.kv_cache.cache import Cache
from otel_llm_inference.state.requests.account import NOT_YET, RUNNING, Account, Mark
from otel_llm_inference.state.requests.culprit import INTERFERING, QUEUEING, Culprit
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.scheduler import Scheduler
from otel_llm_inference.state.slowdowns.detector import Detector
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.workload import SAMPLING_OPTIONS, options_in


class Charges:
    """One engine's blame for each kind of delay."""

    def __init__(self, scheduler: Scheduler, cache: Cache, admission: Admission, slowdowns: Detector) -> None:
        self._scheduler, self._cache, self._admission, self._slowdowns = scheduler, cache, admission, slowdowns
        self.in_batch = Blame(INTERFERING)  # for what prefills add to the steps of running requests
        self.in_queue = {
            each: Blame(INTERFERING if each == INTERFERENCE else QUEUEING)
            for each in (KV_BLOCKS, BATCH_SLOTS, TOKEN_BUDGET, INTERFERENCE, LORA)
        }
        self._for_options = {each: Blame(INTERFERING) for each in SAMPLING_OPTIONS}
        self._blames = self.in_batch, *self.in_queue.values(), *self._for_options.values()
        self.roster, self._slot_holders = Roster(self._blames), SlotHolders(self._scheduler)
        self._waiting_marks: Mapping[str, Mark] = {}  # the last, which most of a burst can share

    def forget_retired(self) -> None:
        for blame in self._blames:
            blame.forget_retired()
        self._waiting_marks = {}

    # A victim's stretches

    def marks_for_waiting(self) -> Mapping[str, Mark]:
        waiting = self._admission.waiting
        marks = {reason: blame.mark(waiting) for reason, blame in self.in_queue.items()}
        if marks != self._waiting_marks:
            self._waiting_marks = marks
        return self._waiting_marks

    def marks_for_running(self, request: Request) -> dict[str, Mark]:
        own = options_in(request.sampling)  # what those add is its own time, whoever else asks for them
        marks = {option: blame.mark() for option, blame in self._for_options.items() if option not in own}
        return {INTERFERENCE: self.in_batch.mark(), **marks}

    def take_shares(self, request: Request, account: Account) -> None:
        """A stretch ends, so note who has been charged since it began."""
        for stretch in account.stretches[-2:]:
            for reason, mark in stretch.marks.items():
                is_running = stretch.kind == RUNNING
                blame = self._for_options.get(reason, self.in_batch) if is_running else self.in_queue[reason]
                if blame.total == mark.total:
                    continue
                own = stretch.own_prefill if blame is self.in_batch else 0
                if shares := blame.since(mark, stretch.start, account.culprit.call, own):
                    stretch.shares = {**stretch.shares, reason: shares}
                    if reason in self._for_options:
                        stretch.options = {**stretch.options, reason: blame.total - mark.total}
                    elif reason == BATCH_SLOTS:
                        shares.lower_priority = self._slot_holders.share_below(request, mark.total, blame.total)
            stretch.marks = NOT_YET

    # A step's culprits

    def for_options(self, step: Step, decoding: float) -> float:
        """Return what sampling options added to the step."""
        added = added_work.by_options(step, self._slowdowns.cost, decoding)
        for option, nanoseconds in added.items():
            users = self._culprits(dict.fromkeys(step.option_users[option], 1))
            self._for_options[option].charge(users, nanoseconds, len(step.requests) - len(users))
            for culprit in users:
                culprit.call.add_work({option: nanoseconds / len(users)})
                culprit.sampling_time += nanoseconds / len(users)
        return sum(added.values())

    def for_batch(self, step: Step, prefills: Mapping[Culprit, float], added: float) -> None:
        queues = self._scheduler.queues
        sitting_out = queues.running if queues and step.scheduled.is_aside else 0
        self.in_batch.charge(prefills, added, max(sitting_out, len(step.requests)) - 1)

    def for_queue(
        self,
        reason: str,
        nanoseconds: int,
        prefill_tokens: Mapping[Culprit, float],
        prefills: Mapping[Culprit, float],
        share: float,
        batch: tuple[str, ...],
        waiting: int,
    ) -> None:
        admission = self._admission
        if LORA in admission.held.values():
            find = self._scheduler.requests.get
            adapted = (id for id in batch if (it := find(id)) and it.lora)
            self.in_queue[LORA].charge(self._culprits(dict.fromkeys(adapted, 1)), nanoseconds, len(admission.held))
        if reason == BATCH_SLOTS and admission.limits:
            self._slot_holders.note(batch, admission.limits.batch_slots, self.in_queue[reason].total)
        if reason == OTHER:  # there was room, so a new request waited only for this step to end
            self.in_queue[INTERFERENCE].charge(prefills, nanoseconds * share, waiting)
        else:
            self.in_queue[reason].charge(self._users_of(reason, batch, prefill_tokens), nanoseconds, waiting)

    def _users_of(
        self, limit: str, batch: tuple[str, ...], prefill_tokens: Mapping[Culprit, float]
    ) -> dict[Culprit, float]:
        """How much of what ran out each request had: blocks, one slot, or its tokens in the step."""
        if limit == KV_BLOCKS:
            held = self._cache.own_blocks()
            for id in self._admission.parked:  # these wait for blocks themselves
                held.pop(id, None)
            return self._culprits(held)
        members = self._culprits(dict.fromkeys(batch, 1))
        return {**members, **prefill_tokens} if limit == TOKEN_BUDGET else members

    def _culprits(self, weights: Mapping[str, float]) -> dict[Culprit, float]:
        find, retained = self._scheduler.requests.get, self._cache.retained
        found = ((retained[id].request if id in retained else find(id), weight) for id, weight in weights.items())
        return {request.account.culprit: weight for request, weight in found if request and request.account}
