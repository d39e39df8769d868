"""One request, put together from the front end's events and the scheduler's."""

from __future__ import annotations

from collections.abc import Mapping
from sys import intern
from typing import Any

from msgspec import Struct, field

from otel_llm_inference.journal import events
from otel_llm_inference.schema.outcomes import UNAUTHORISED, has_run_away, is_clients_fault
from otel_llm_inference.state.requests.account import Account
from otel_llm_inference.state.requests.compile_wait import CompileWait
from otel_llm_inference.state.requests.earlier import Divergence, PreviousTurn
from otel_llm_inference.state.requests.occupancy import Holding, Occupancy
from otel_llm_inference.state.requests.wasted import Wasted
from otel_llm_inference.state.totals import Totals

MAX_PHASES = 256
QUEUE, PREFILL, DECODE, PREEMPTED = "queue", "prefill", "decode", "preempted"
_NO_BLOCKS = Occupancy()  # shared by all that have held none, as is the next
_NO_PREPARATION: Mapping[str, int] = {}


class Phase(Struct, gc=False):
    """A time in which a request was queued, in prefill, in decode or preempted, as its child spans show it."""

    name: str
    start: int
    cause: events.RequestAdmitted | events.RequestPreempted | None = None
    end: int | None = None


class Request(Struct, eq=False, gc=False):
    """One sequence. Times are monotonic nanoseconds, and a field is `None` until its event has come."""

    id: str
    engine: str  # its engine's key
    arrival: int
    phase: Phase
    client_id: str | None = None
    operation: str | None = None
    trace_headers: Mapping[str, str] | None = None
    received: events.RequestReceived | None = None
    server_pid: int | None = None  # if that process says when it hands the end on
    is_streamed: bool = False  # and each output before that
    sent: int | None = None  # by its front end, to the engine
    queued_at: int | None = None
    finished_at: int | None = None
    first_output: int | None = None  # when its client could have the first token
    handed_on: int | None = None
    reply: events.ServerReplied | None = None
    awaits_status: bool = False  # of its stream, without which no token can reach its client
    is_first_token_due: bool = False  # it has had one, but its reply has yet to show when its client could have it
    held_back: int = 0  # nanoseconds for which its first token waited for that status
    reply_delay: int = 0  # nanoseconds from when the server had all of its reply's outputs until it had sent them
    is_undelivered: bool = False  # its server ended first
    queued: events.RequestQueued | None = None
    sampling: events.SamplingDescribed | None = None
    split: events.RequestSplit | None = None
    answered: events.RequestAnswered | None = None
    measured: events.RequestMeasured | None = None
    finished: events.RequestFinished | None = None
    end: int | None = None
    prompt_tokens: int | None = None
    first_token: int | None = None
    last_token: int | None = None
    first_step: int | None = None
    last_step: int | None = None
    outputs: int = 0  # the steps that had given it tokens when it last began or ceased to get them
    tokens_when_cut_off: int | None = None  # for one whose end neither side gave a count for, as after a crash
    prefilled: int = 0  # tokens, since it was last admitted, with those that it did not have to compute
    cached_tokens: int = 0
    loaded_tokens: int = 0
    misses: Mapping[str, int] | None = None  # prompt tokens, by cause
    prefix_tokens: int | None = None  # with which its prompt begins as an earlier request did, cached or not
    prefix_id: str | None = None  # that request's
    divergence: Divergence | None = None
    previous_turn: PreviousTurn | None = None
    resumed_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    corrupted_step: int | None = None  # the first in which its logits held NaNs
    is_runaway: bool = False  # known once it closes
    incomplete: bool = False  # some of its events were in a gap
    is_closed: bool = False
    occupancy: Occupancy = field(default_factory=lambda: _NO_BLOCKS)
    earlier_phases: tuple[Phase, ...] = ()
    omitted_phases: int = 0
    compile_waits: tuple[CompileWait, ...] = ()
    holds: tuple[tuple[int, str | None], ...] = ()  # from when its scheduler passed it over for a reason, or no longer
    account: Account | None = None
    wasted: Wasted | None = None
    trace: Any = None  # a place for the observer's own use, which the state never reads
    _most_computed: int = 0
    _resumed_from: int | None = None

    @classmethod
    def arriving(cls, id: str, engine: str, time: int) -> Request:
        return cls(id, engine, time, Phase(QUEUE, time))

    def enter(self, phase: Phase) -> None:
        ended, self.phase = self.phase, phase
        ended.end = phase.start
        if len(self.earlier_phases) < MAX_PHASES:
            self.earlier_phases += (ended,)
        else:
            self.omitted_phases += 1

    def receive(self, event: events.RequestReceived, time: int, pid: int) -> None:
        # A long queue is mostly these events, so they keep no second copy of anything.
        event.engine, event.request, event.preparation = self.engine, self.id, event.preparation or _NO_PREPARATION
        if event.client_id == self.id:
            event.client_id = self.id
        self.client_id, self.operation = event.client_id, event.operation
        self.trace_headers, self.received, self.sent = event.trace_headers, event, time
        self.awaits_status = event.awaits_status
        if event.is_served:  # until now it was the server's work, and no wait in a queue
            self.server_pid, self.is_streamed, self.phase.start = pid, event.is_streamed, time

    def begin_reply(self, time: int) -> None:
        self.awaits_status = False
        if self.first_output is not None:
            self.held_back, self.first_output = time - self.first_output, time

    def end_reply(self, event: events.ServerReplied, delay: int) -> None:
        """An unstreamed reply's delay moves its first token as well as its end, so that its TPOT stays the same."""
        self.reply = event
        if self.end is not None and self.is_reply_timed and not self.was_given_up:
            self.reply_delay, self.end = delay, self.end + delay
            if self.first_output is not None:
                self.first_output += delay if self.is_unstreamed else 0
                self.end = max(self.end, self.first_output)
        if event.has_hung_up and self.awaits_status and self.first_output is not None:
            self.held_back = max(0, (self.end or event.ended) - self.first_output)
            self.first_output, self.is_first_token_due = None, False

    def queue(self, event: events.RequestQueued, time: int) -> None:
        event.request, event.operation = self.id, intern(event.operation)
        if event.engine == self.engine:
            event.engine = self.engine
        self.engine, self.queued, self.prompt_tokens = event.engine, event, event.prompt_tokens
        self.operation, self.queued_at = self.operation or event.operation, time

    def admit(self, event: events.RequestAdmitted, totals: Totals, time: int) -> int:
        """Return how many tokens it has to compute again."""
        cause, self.prefilled = self.phase.cause, event.cached_tokens
        if self.first_step is None:
            self._admit_first(event, totals)
        else:
            self._resumed_from = event.cached_tokens
            self.resumed_tokens += event.cached_tokens
            totals.tokens["resumed"] += event.cached_tokens
        was_swapped = isinstance(cause, events.RequestPreempted) and cause.mode == "swap"
        self.enter(Phase(DECODE, time) if was_swapped and self.first_token is not None else Phase(PREFILL, time, event))
        return max(0, self._most_computed - event.cached_tokens)

    def _admit_first(self, event: events.RequestAdmitted, totals: Totals) -> None:
        self.first_step, self.cached_tokens, self.loaded_tokens = event.step, event.cached_tokens, event.loaded_tokens
        if self.half == "decode":  # its prompt was counted where it was computed
            totals.tokens["transferred"] += event.loaded_tokens
            if (missing := (self.prompt_tokens or 0) - 1 - event.cached_tokens) > 0:  # the last is always computed
                self.recomputed_tokens += missing
                totals.tokens["recomputed"] += missing
        else:
            totals.tokens["input"] += self.prompt_tokens or 0
            totals.tokens["cached"] += event.cached_tokens

    def occupy(self, time: int, holding: Holding) -> None:
        if self.occupancy is _NO_BLOCKS:
            self.occupancy = Occupancy()
        self.occupancy.change(time, holding)

    def hold(self, reason: str | None, time: int) -> None:
        if len(self.holds) < MAX_PHASES + (reason is None):
            self.holds += ((time, reason),)

    def preempt(self, event: events.RequestPreempted, totals: Totals, time: int) -> None:
        self.preemptions += 1
        self._stop_computing(event.computed_tokens, totals)
        self.enter(Phase(PREEMPTED, time, event))

    def finish(self, event: events.RequestFinished, totals: Totals, time: int) -> None:
        self.finished, self.finished_at = event, time
        self._stop_computing(event.computed_tokens, totals)

    def _stop_computing(self, computed_tokens: int, totals: Totals) -> None:
        """Count the tokens that it has computed for a second time since it last resumed."""
        again = 0
        if self._resumed_from is not None:
            again = max(0, min(computed_tokens, self._most_computed) - self._resumed_from)
        self._most_computed, self._resumed_from = max(self._most_computed, computed_tokens), None
        self.recomputed_tokens += again
        totals.tokens["recomputed"] += again

    def has_run_to(self, context_limit: int) -> bool:
        """Whether its answer went on to that limit, though its client asked for no fixed length."""
        queued, tokens = self.queued, self.output_tokens or 0
        if queued is None or self.reason != "length" or queued.ignores_eos or queued.min_tokens >= tokens:
            return False
        return not self.is_session and has_run_away(self.input_tokens or 0, tokens, context_limit)

    @property
    def is_whole(self) -> bool:
        """Every side that knows of it has recorded its end."""
        if self.reply is None and self.received is not None and self.received.awaits_reply:
            return False
        if self.was_refused:
            return True
        return self.finished is not None and not self.awaits_server and (self.client_id is None or bool(self.answered))

    @property
    def whole_account(self) -> Account | None:
        """Its account, if a scheduler here had it and none of its events is missing."""
        return None if self.incomplete or self.queued is None else self.account

    @property
    def half(self) -> str | None:
        return self.split.half if self.split else None

    @property
    def lora(self) -> str | None:
        return self.received.lora if self.received else None

    @property
    def session(self) -> str | None:
        """The conversation that its client says it belongs to."""
        return self.received.session if self.received else None

    @property
    def tenant(self) -> str | None:
        if self.received is None or (self.reply is not None and self.reply.status in UNAUTHORISED):
            return None
        return self.received.tenant

    @property
    def awaits_server(self) -> bool:
        return self.server_pid is not None and self.handed_on is None

    @property
    def is_reply_timed(self) -> bool:
        return self.received is not None and self.received.is_reply_timed

    @property
    def awaits_timed_reply(self) -> bool:
        return self.server_pid is not None and self.reply is None and self.is_reply_timed

    @property
    def is_unstreamed(self) -> bool:
        return self.received is not None and self.received.is_unstreamed

    @property
    def is_waiting(self) -> bool:
        return self.phase.name in (QUEUE, PREEMPTED)

    @property
    def reason(self) -> str | None:
        ending = self.answered or self.finished
        if ending is None:
            return None
        # An answer that its client did not stay for is no success, even if the engine finished it.
        return "abort" if self.reply and self.reply.has_hung_up and ending.reason != "error" else ending.reason

    @property
    def error_type(self) -> str | None:
        status, has_failed = (self.reply.status, self.reply.has_failed) if self.reply else (200, False)
        if self.was_refused and is_clients_fault(str(status)):
            return str(status)
        if self.answered and self.answered.error_type:
            return self.answered.error_type
        reason = None if self.is_undelivered else self.reason
        if reason in (None, "error"):
            return "engine_error" if reason else "unfinished"
        may_be_hang_up = reason == "abort" and not has_failed  # some servers answer one with a 400
        return str(status) if status >= (500 if may_be_hang_up else 400) else None

    @property
    def was_refused(self) -> bool:
        return self.queued is None and self.answered is not None and self.answered.is_refusal

    @property
    def was_given_up(self) -> bool:
        return self.answered is not None and self.answered.reason == "abort"

    @property
    def is_session(self) -> bool:
        """Its scheduler knows one chunk at a time, and takes its end for an abort."""
        return self.queued is not None and self.queued.is_session

    @property
    def accepted_tokens(self) -> int:
        """The accepted drafts, where its engine counts none: a step gives a request one token without any."""
        if self.finished is None or self.measured or self.incomplete or self.is_session or not self.outputs:
            return 0
        return max(0, self.finished.output_tokens - self.outputs)

    @property
    def input_tokens(self) -> int | None:
        if self.measured is not None:
            return self.measured.prompt_tokens
        if self.answered and self.answered.input_tokens is not None:
            return self.answered.input_tokens
        return None if self.is_session else self.prompt_tokens

    @property
    def output_tokens(self) -> int | None:
        if self.answered and self.answered.output_tokens is not None:
            return self.answered.output_tokens
        return self.finished.output_tokens if self.finished and not self.is_session else self.tokens_when_cut_off
