"""An engine's live requests with their lengths and blocks, kept from facts at no cost in a steady step.

The engine's process keeps one to restate from. The reporter, and the reader of a black box, rebuild it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from otel_llm_inference.journal import events


class Row(NamedTuple):
    prompt_tokens: int | None
    outputs: int  # the steps that have given it tokens
    device_blocks: int
    host_blocks: int


class Roster:
    def __init__(self) -> None:
        self.prompts: dict[str, int | None] = {}
        self.batch: set[str] = set()
        self.outputs_are_tokens = True  # until a step gives a request several
        self._held: dict[str, Sequence[int]] = {}
        self._outputs: dict[str, int] = {}
        self._receiving_since: dict[str, int] = {}
        self._completed = 0

    def row(self, id: str) -> Row:
        device, _, host = self._held.get(id, (0, 0, 0))
        running = self._completed - self._receiving_since.get(id, self._completed)
        return Row(self.prompts.get(id), self._outputs.get(id, 0) + running, device, host)

    def queued(self, fact: events.RequestQueued) -> None:
        self.prompts[fact.request] = fact.prompt_tokens
        self._held.pop(fact.request, None)
        if fact.request in self._receiving_since:  # the id is being used again
            self._receiving_since[fact.request] = self._completed

    def admitted(self, fact: events.RequestAdmitted) -> None:
        self.prompts.setdefault(fact.request, fact.prompt_tokens)

    def scheduled(self, fact: events.StepScheduled) -> None:
        self.batch.difference_update(fact.left)
        self.batch.update(fact.joined)

    def completed(self, fact: events.StepCompleted) -> None:
        for id in fact.left:
            self._stop_receiving(id)
        for id in fact.joined:
            self._receiving_since.setdefault(id, self._completed)
        self._completed += 1
        if (fact.output_tokens or 0) > len(self._receiving_since):
            self.outputs_are_tokens = False

    def holdings_changed(self, fact: events.HoldingsChanged) -> None:
        self._held.update(fact.blocks)
        if len(self._held) > len(self.prompts):  # requests that have ended can keep blocks
            self._held = {id: blocks for id, blocks in self._held.items() if id in self.prompts}

    def finished(self, id: str) -> None:
        self.prompts.pop(id, None)
        self._held.pop(id, None)
        self._outputs.pop(id, None)

    def resynchronised(self, fact: events.Resynchronised) -> None:
        for id in list(self._receiving_since):
            self._stop_receiving(id)
        for id in self.prompts.keys() - set(fact.requests):
            self.finished(id)
        self.batch.clear()

    def restate(self, engine: str) -> events.RosterRestated:
        started = (self.batch | self._held.keys() | self._outputs.keys()) & self.prompts.keys()
        rows = {id: self.row(id) for id in started}
        return events.RosterRestated(
            engine, list(self.batch), list(self._receiving_since), rows, self.outputs_are_tokens
        )

    def restated(self, fact: events.RosterRestated) -> None:
        self.batch, self.outputs_are_tokens = set(fact.batch), fact.outputs_are_tokens
        self._receiving_since = dict.fromkeys(fact.receivers, self._completed)
        for id, (prompt_tokens, outputs, device, host) in fact.rows.items():
            self.prompts[id], self._outputs[id], self._held[id] = prompt_tokens, outputs, (device, 0, host)

    def feed(self, fact: events.Event) -> None:
        match fact:
            case events.StepScheduled():
                self.scheduled(fact)
            case events.StepCompleted():
                self.completed(fact)
            case events.HoldingsChanged():
                self.holdings_changed(fact)
            case events.RequestQueued():
                self.queued(fact)
            case events.RequestAdmitted():
                self.admitted(fact)
            case events.RequestFinished():
                self.finished(fact.request)
            case events.Resynchronised():
                self.resynchronised(fact)
            case events.RosterRestated():
                self.restated(fact)

    def _stop_receiving(self, id: str) -> None:
        since = self._receiving_since.pop(id, self._completed)
        if id in self.prompts:
            self._outputs[id] = self._outputs.get(id, 0) + self._completed - since
