"""Gives an engine each arrival and abort at the point at which the dump has it, and compares what follows."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from otel_llm_inference.dump.reader import End, Event, Output, Row, Step
from otel_llm_inference.dump.replay import allowed
from otel_llm_inference.dump.state import Request

Batch = Mapping[str, tuple[int, int]]  # request -> its prefix and input lengths
_Part = tuple[list[Request | End], Step | Output | None]  # what happened before a step, an output or the end


@dataclass
class Progress:
    """What the child has found so far. It is sent at every step, since the child may not live to send another."""

    stage: str = "starting"  # then catching up, replaying and done
    engine_version: str = ""
    step: int = 0  # the dump's number for the last step scheduled
    steps: int = 0
    in_flight: int = 0  # how many steps, up to that one, have no output yet
    workers_are_apart: bool = False
    batches_differing: int = 0
    first_batch_difference: str = ""
    tokens_compared: int = 0
    requests_differing: int = 0
    first_token_difference: str = ""
    error: str = ""
    message: str = ""
    is_refusal: bool = False  # the error came before the engine had run anything of what caused it


class Engine(Protocol):
    """In a turn it calls the player's `scheduled`, `before_output` and `completed`."""

    def is_greedy(self, sampling: Mapping[str, Any]) -> bool: ...
    def add(self, request: Request, prompt: list[int], sampling: dict[str, Any]) -> None: ...
    def abort(self, request: str) -> None: ...
    def has_work(self) -> bool: ...
    def turn(self) -> None: ...
    def catch_up(self, prefixes: Iterable[tuple[str, int]]) -> None:
        """Compute each request's prefix alone, as the iterable adds it, and leave them all running."""

    def stop_scheduling(self) -> None: ...


def _parts(events: Iterable[Event], first_step: int) -> Iterator[_Part]:
    actions: list[Request | End] = []
    for event in events:
        if isinstance(event, Request | End):
            actions.append(event)
        elif isinstance(event, Step | Output) and event.number >= first_step:
            yield actions, event
            actions = []
    yield actions, None


class Player:
    """One replay of a dump's events against an engine."""

    def __init__(self, events: Iterable[Event], first_step: int, steps: int, tell: Callable[[Progress], None]) -> None:
        """`steps` may be one more than the events have, for a failure that lay in scheduling the next."""
        self.progress = Progress()
        self._tell = tell
        self._parts = _parts(events, first_step)
        self._part = next(self._parts)
        self._overdue: list[Request | End] = []
        self._steps_ahead: deque[Step] = deque()
        self._outputs_ahead = 0
        self._steps_left = steps
        self._recorded: dict[str, Request] = {}
        self._outputs: dict[str, int] = {}  # for each greedy request that still agrees, its tokens so far

    def play(self, engine: Engine) -> None:
        self._engine = engine
        self._catch_up()
        self._enter("replaying")
        while self._steps_left or self.progress.in_flight:
            self._feed(not isinstance(self._part[1], Output))
            before = self._steps_left, self.progress.in_flight
            if self.progress.in_flight or engine.has_work():
                engine.turn()
            else:  # it has run out of requests sooner than the recorded engine did
                self.scheduled({})
                self.completed({})
            if before == (self._steps_left, self.progress.in_flight):
                time.sleep(0.001)  # it may be waiting for a grammar or a cache load
        self._enter("done")

    def scheduled(self, batch: Batch) -> None:
        if self.progress.stage == "replaying":
            self.progress.in_flight += 1
            self._steps_left -= 1
            while not self._steps_ahead and self._advance():
                pass
            if self._steps_ahead:
                self._compare_batch(self._steps_ahead.popleft(), batch)
            else:
                self.progress.step += 1
            if not self._steps_left:
                self._engine.stop_scheduling()
        self._tell(self.progress)

    def before_output(self) -> None:
        if self.progress.stage == "replaying" and isinstance(self._part[1], Output) and not self._outputs_ahead:
            self._feed(True)

    def completed(self, tokens: Mapping[str, Sequence[int]]) -> None:
        if self.progress.stage == "replaying":
            self.progress.in_flight -= 1
            while not self._outputs_ahead and self._advance():
                pass
            self._outputs_ahead = max(0, self._outputs_ahead - 1)
        for id in filter(self._outputs.__contains__, tokens):
            self._compare_tokens(id, tokens[id])
        self._tell(self.progress)

    def _enter(self, stage: str) -> None:
        self.progress.stage = stage
        self._tell(self.progress)

    def _advance(self) -> bool:
        actions, marker = self._part
        if marker is None:
            return False
        self._overdue += actions
        if isinstance(marker, Step):
            self._steps_ahead.append(marker)
        else:
            self._outputs_ahead += 1
        self._part = next(self._parts)
        return True

    def _feed(self, is_due: bool) -> None:
        actions, self._overdue = self._overdue, []
        if is_due and not self._steps_ahead:
            actions += self._part[0]
            self._part[0].clear()
        for action in actions:
            if isinstance(action, Request):
                self._add(action, len(action.prompt or ()) + action.output_on_arrival)
            elif self._recorded.pop(action.request, None):
                # Besides aborts, this is how a stop string ends a request, and a sampled one ends on time.
                self._engine.abort(action.request)
                self._outputs.pop(action.request, None)

    def _add(self, request: Request, length: int) -> None:
        """Submit the first `length` of the request's tokens as its prompt."""
        prompt = [token for token in request.tokens(0, length) if token is not None]
        done, sampling = len(prompt) - len(request.prompt or ()), allowed.only(allowed.SAMPLING, request.sampling)
        for limit, least in ("max_tokens", 1), ("min_tokens", 0):
            if limit in sampling:
                sampling[limit] = max(least, sampling[limit] - done)
        self._recorded[request.id] = request
        if self._engine.is_greedy(sampling):
            self._outputs[request.id] = done
        else:  # another draw must not end it early
            sampling |= {"ignore_eos": True, "stop_token_ids": [], "eos_token_id": -1}
        self.progress.is_refusal = True
        self._engine.add(request, prompt, sampling)
        self.progress.is_refusal = False

    def _catch_up(self) -> None:
        actions, step = self._part
        rows = [row for row in step.rows if row.request.is_restated] if isinstance(step, Step) else []
        running = [row for row in rows if row.prefix_length]
        # One that has ended and is not in the first step was only waiting for its last output.
        gone = {each for each in actions if isinstance(each, Request) and each.is_restated and each.has_ended}
        handled = gone.difference(row.request for row in rows).union(row.request for row in running)
        actions[:] = [each for each in actions if each not in handled]
        if running:
            self._enter("catching up")
            self._engine.catch_up(map(self._add_running, running))

    def _add_running(self, row: Row) -> tuple[str, int]:
        request, prefix = row.request, row.prefix_length
        self._add(request, prefix if row.phase == "decode" else len(request.prompt or ()) + request.output_on_arrival)
        return request.id, prefix

    def _compare_batch(self, step: Step, batch: Batch) -> None:
        progress = self.progress
        progress.step, progress.steps = step.number, progress.steps + 1
        recorded = {row.request.id: (row.prefix_length, row.input_length) for row in step.rows}
        if recorded != batch:
            progress.batches_differing += 1
            id = next(id for id in (*recorded, *batch) if recorded.get(id) != batch.get(id))
            was, now = ("{1} tokens after {0}".format(*of[id]) if id in of else "no tokens" for of in (recorded, batch))
            difference = f"step {step.number}: request {id[:100]} had {was}, and now has {now}"
            progress.first_batch_difference = progress.first_batch_difference or difference

    def _compare_tokens(self, id: str, tokens: Sequence[int]) -> None:
        progress, done = self.progress, self._outputs[id]
        self._outputs[id] += len(tokens)
        recorded = self._recorded[id].output[done : done + len(tokens)]
        for at, (was, now) in enumerate(zip(recorded, tokens, strict=False), done + 1):
            progress.tokens_compared += 1
            if was != now:
                del self._outputs[id]
                progress.requests_differing += 1
                difference = f"token {at} of request {id[:100]} was {was}, and now is {now}"
                progress.first_token_difference = progress.first_token_difference or difference
                return
