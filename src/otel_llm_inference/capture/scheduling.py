"""A scheduler's side of steps, requests and blocks. Only what has changed is written."""

from collections.abc import Callable, Collection, Mapping, Sequence

from otel_llm_inference.capture import launch
from otel_llm_inference.journal import events
from otel_llm_inference.log import logger, printable
from otel_llm_inference.roster import Roster

_NOBODY: Sequence[str] = ()


class _Membership:
    """Turns a series of groups of ids into who joined and who left, with no Python loop over a group."""

    def __init__(self) -> None:
        self.members: set[str] = set()

    def change(self, members: Collection[str]) -> tuple[Sequence[str], Sequence[str]]:
        before, now = self.members, set(members)
        self.members, joined = now, [*(now - before)]
        return joined, _NOBODY if len(before) + len(joined) == len(now) else [*(before - now)]


class SchedulerProbe:
    def __init__(self, engine: str, holds_back: bool = False) -> None:
        """One that holds its facts back writes them at each `flush`, as one record."""
        self.engine = engine
        self._unwritten: list[events.Event] = []
        self._tell: Callable[[events.Event], None] = self._unwritten.append if holds_back else launch.record
        self.scheduled_steps = 0
        self._completed_steps = self._skipped = 0
        self._gaps = launch.gaps()
        self._peaks: dict[str, tuple[int, int]] = {}
        self._roster = Roster()
        self._quarter = launch.quarter()
        self._forget()

    def _forget(self) -> None:
        self._batch = _Membership()
        self._receivers = _Membership()
        self._stated: dict[str, events.Event] = {}

    def flush(self) -> None:
        if self._unwritten:
            try:
                launch.record(self._unwritten)
            finally:
                self._unwritten.clear()

    def resynchronise(self, live_requests: Collection[str]) -> bool:
        """If the reporter has missed facts, start afresh and return true: the caller restates all holdings."""
        if self._gaps == launch.gaps():
            return False
        self._gaps = launch.gaps()
        self._forget()
        fact = events.Resynchronised(self.engine, list(live_requests))
        self._roster.resynchronised(fact)
        self._tell(fact)
        self._quarter = -1
        return True

    def missed_an_end(self, live_requests: Collection[str]) -> bool:
        """More requests are told of than the engine has, so a hook is off. If so, `resynchronise` will act."""
        if len(self._roster.prompts) <= len(live_requests):
            return False
        self._gaps, self._peaks = -1, {id: peaks for id, peaks in self._peaks.items() if id in live_requests}
        return True

    def skip_to(self, number: int) -> None:
        """For a lane with no step in flight: its next has this number, and other lanes took those between."""
        self._skipped = number - 1 - self.scheduled_steps
        self.scheduled_steps = self._completed_steps = number - 1

    def step_scheduled(self, batch: Collection[str], prefill_tokens: int, decode_tokens: int) -> None:
        if self._quarter != launch.quarter():
            self._roster.batch = self._batch.members.copy()
            for told in self._roster.restate(self.engine), *self._stated.values():
                self._tell(told)
            self.flush()  # else a large restatement would itself make the next one due
            self._quarter = launch.quarter()
        self.scheduled_steps += 1
        joined, left = self._batch.change(batch)
        number = self.scheduled_steps
        self._tell(events.StepScheduled(self.engine, number, len(batch), joined, left, prefill_tokens, decode_tokens))

    def step_completed(self, receivers: Collection[str], output_tokens: int) -> None:
        """Steps complete in the order in which they were scheduled."""
        self._completed_steps += 1
        joined, left = self._receivers.change(receivers)
        fact = events.StepCompleted(self.engine, self._completed_steps, joined, left, output_tokens, self._skipped)
        self._roster.completed(fact)
        self._tell(fact)

    def queues(self, running: int, waiting: int, swapped: int | None = None, is_resting: bool = False) -> None:
        fact = events.QueuesChanged(self.engine, running, waiting, swapped, is_resting)
        if fact == self._stated.get("queues"):
            return
        if not (running or waiting or swapped):
            # An idle engine has no next step in which to restate what an overrun has lost.
            self._stated.pop("queues", None)
            for stated in self._stated.values():
                self._tell(stated)
        self._state("queues", fact)

    def pool(self, tier: str, active: int, cached: int, free: int, reserved: int, fill: float | None = None) -> None:
        self._state(tier, events.PoolChanged(self.engine, tier, active, cached, free, reserved, fill))

    def moved(self, to_host: int, to_device: int) -> None:
        self._state("moved", events.BlocksMoved(self.engine, to_host, to_device))

    def _state(self, subject: str, fact: events.Event) -> None:
        if fact != self._stated.get(subject):
            self._stated[subject] = fact
            self._tell(fact)

    def holdings(self, blocks: Mapping[str, tuple[int, int, int]]) -> None:
        fact = events.HoldingsChanged(self.engine, blocks)
        self._roster.holdings_changed(fact)
        self._tell(fact)
        if self._peaks:
            for request in blocks.keys() & self._peaks.keys():
                (device, _, host), (most_device, most_host) = blocks[request], self._peaks[request]
                self._peaks[request] = max(device, most_device), max(host, most_host)

    def queued(
        self, request: str, operation: str, prompt_tokens: int | None, max_tokens: int | None, is_session: bool = False
    ) -> None:
        fact = events.RequestQueued(self.engine, request, operation, prompt_tokens, max_tokens, is_session)
        self._roster.queued(fact)
        self._tell(fact)
        if launch.settings.log_requests:
            self._peaks[request] = 0, 0

    def admitted(self, request: str, cached_tokens: int) -> None:
        """Call this before `step_scheduled` for the step that admits the request."""
        prompt_tokens = self._roster.prompts.get(request)
        self._tell(events.RequestAdmitted(self.engine, request, self.scheduled_steps + 1, cached_tokens, prompt_tokens))

    def preempted(self, request: str, mode: str, computed_tokens: int, held: Mapping[str, int] | None) -> None:
        """`held` gives each request's device blocks just before the preemption, if they are known."""
        largest = max(held, key=held.__getitem__) if held else None
        self._tell(
            events.RequestPreempted(
                self.engine,
                request,
                self.scheduled_steps + 1,
                mode,
                computed_tokens,
                held.get(request, 0) if held else None,
                largest,
                held[largest] if held and largest is not None else None,
            )
        )

    def finished(self, request: str, reason: str, output_tokens: int, computed_tokens: int) -> None:
        self._roster.finished(request)
        self._tell(events.RequestFinished(self.engine, request, reason, output_tokens, computed_tokens))
        if request in self._peaks:
            device, host = self._peaks.pop(request)
            on_host = f"peak CPU blocks {host}" if "host" in self._stated else "no CPU tier"
            logger.info(
                "request %s finished (%s) after %d tokens%s",
                printable(request[:200]),
                reason,
                output_tokens,
                f": peak GPU blocks {device}, {on_host}" if "device" in self._stated else "",
            )
