"""When each request got its tokens. Only those that begin or cease to get them are looked at."""

from collections.abc import Iterable, Mapping

from otel_llm_inference.journal import events
from otel_llm_inference.state.requests.request import DECODE, PREFILL, Phase, Request
from otel_llm_inference.state.scheduler import Scheduler
from otel_llm_inference.state.totals import Totals


class OutputObserver:
    """The notices of tokens, from which TTFT and ITL come."""

    def first_token(self, request: Request, time: int) -> None: ...

    def next_tokens(self, engine: str, gap: int, count: int, example: Request | None) -> None:
        """So many of this engine's requests have each got a token, `gap` after their last."""


class Outputs:
    """Which of an engine's requests are getting tokens, and since when."""

    def __init__(self, scheduler: Scheduler, totals: Totals, observer: OutputObserver) -> None:
        self._scheduler, self._totals, self._observer = scheduler, totals, observer
        self.are_tokens = True  # until a step gives a request several
        self._completed = 0
        self._receiving_since: dict[str, int] = {}  # for those that the last step gave a token
        self._timed_here: dict[str, None] = {}  # of those, the ones whose outputs no server times
        self._steady_batch: tuple[str, ...] | None = None  # the last step's, if all of it got one
        self._last_time = 0
        self._prefilling: dict[str, int] = {}  # request -> the step that admitted it

    def of(self, request: Request) -> int:
        """How many steps have given it tokens."""
        return request.outputs + self._completed - self._receiving_since.get(request.id, self._completed)

    def closing(self, request: Request) -> None:
        """The steps show how far a request had got, if none was missed and each gave it one token."""
        if request.output_tokens is None and request.whole_account and self.are_tokens and not request.is_session:
            request.tokens_when_cut_off = self.of(request)

    def restore(self, request: Request, outputs: int) -> None:
        request.outputs += outputs - self.of(request)

    def expect_first_token(self, request: str, step: int) -> None:
        self._prefilling[request] = step

    def step_completed(self, event: events.StepCompleted, batch: tuple[str, ...], time: int) -> None:
        joined: set[str] | tuple[()] = ()
        if batch is not self._steady_batch or event.without_output:
            joined = self._change_receivers(batch, event)
        if self._timed_here:
            example = self._scheduler.reported(next(iter(self._timed_here)))
            self._observer.next_tokens(event.engine, time - self._last_time, len(self._timed_here), example)
        for id in joined:
            self._begin(id, time)
        self._completed, self._last_time = self._completed + 1, time
        if event.output_tokens is not None:
            unused = self._count_prefill_halves(joined) if self._scheduler.roles else 0
            self._totals.tokens["output"] += event.output_tokens - unused
            self.are_tokens &= event.output_tokens <= len(self._receiving_since) or not batch
        if self._prefilling:
            self._end_prefills(event.number, time)

    def handed_on(self, event: events.OutputsHandedOn, requests: Mapping[str, Request], time: int) -> None:
        """A server has taken up a batch of outputs. Requests whose scheduler is on another host are counted there."""
        for request in filter(None, map(requests.get, event.firsts)):
            if request.first_output is None:
                request.first_output = time
                if request.first_token is not None and not request.incomplete:
                    self._first_token(request, time)
        if (example := requests.get(event.example or "")) is not None and example.queued is not None:
            for gap, count in event.gaps:
                self._observer.next_tokens(example.engine, gap, count, example)

    def forget(self, id: str) -> None:
        self._prefilling.pop(id, None)
        if id in self._receiving_since:
            self._cease(id)
            self._steady_batch = None

    def interrupt(self) -> None:
        """After a gap, the next tokens do not follow the last that were seen."""
        for id in list(self._receiving_since):
            self._cease(id)
        self._steady_batch = None

    def _change_receivers(self, batch: tuple[str, ...], event: events.StepCompleted) -> set[str]:
        """Let go of the requests that got no token in this step, and return those that have begun to get them."""
        now = set(batch).difference(event.without_output) if event.without_output else set(batch)
        joined = now.difference(self._receiving_since)
        if len(now) - len(joined) < len(self._receiving_since):
            for id in self._receiving_since.keys() - now:
                self._cease(id)
        self._steady_batch = None if event.without_output else batch
        return joined

    def _count_prefill_halves(self, ids: Iterable[str]) -> int:
        """The one token of a prefill node is thrown away."""
        return sum(request.half == "prefill" for request in filter(None, map(self._scheduler.requests.get, ids)))

    def _begin(self, id: str, time: int) -> None:
        self._receiving_since[id] = self._completed
        request = self._scheduler.requests.get(id)
        if request is not None and request.is_streamed:
            if request.first_token is None and request.first_output and not request.incomplete:
                self._first_token(request, request.first_output)  # sent on before the step had ended
            request.first_token = request.first_token or time
            return
        self._timed_here[id] = None
        if request is None:
            return
        if request.first_token is None:
            request.first_token = request.first_output = time
            if not request.incomplete and not request.was_given_up:
                self._first_token(request, time)
        elif request.last_token is not None and not request.incomplete and not request.is_session:
            self._observer.next_tokens(self._scheduler.engine, time - request.last_token, 1, request)

    def _first_token(self, request: Request, time: int) -> None:
        """The notice waits if the request's reply may yet show that its client could not have the token so soon."""
        if request.awaits_timed_reply and (request.awaits_status or request.is_unstreamed):
            request.is_first_token_due = True
        else:
            self._observer.first_token(request, time)

    def _cease(self, id: str) -> None:
        since = self._receiving_since.pop(id)
        self._timed_here.pop(id, None)
        if (request := self._scheduler.requests.get(id)) is not None:
            request.outputs += self._completed - since
            request.last_token = self._last_time

    def _end_prefills(self, number: int, time: int) -> None:
        for id in self._prefilling.keys() & self._receiving_since.keys():
            if number >= self._prefilling[id]:
                del self._prefilling[id]
                if (request := self._scheduler.requests.get(id)) and request.phase.name == PREFILL:
                    request.enter(Phase(DECODE, time))
