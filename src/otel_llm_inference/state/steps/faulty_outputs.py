"""Answers whose logits held NaNs, and answers that ran on to the context limit."""

from otel_llm_inference.journal import events
from otel_llm_inference.schema.outcomes import context_limit
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.tracker import Steps
from otel_llm_inference.state.totals import Totals


class FaultObserver:
    """The notice of corrupted logits."""

    def logits_corrupted(self, engine: str, step: Step, nans: dict[str, int], time: int) -> None:
        """These requests of the step have had their first NaNs."""


class FaultyOutputs:
    """The part of an engine that marks and counts its faulty answers."""

    def __init__(self, steps: Steps, totals: Totals, observer: FaultObserver) -> None:
        self._steps, self._scheduler, self._totals, self._observer = steps, steps.scheduler, totals, observer

    def corrupted(self, event: events.LogitsCorrupted, time: int) -> None:
        firsts = {}
        for id, nans in event.nans.items():
            if (request := self._scheduler.requests.get(id)) and request.corrupted_step is None:
                request.corrupted_step, firsts[id] = event.number, nans
                self._totals.faulty_outputs["corrupted"] += 1
        if firsts and (step := self._steps.find(event.number)):
            self._observer.logits_corrupted(self._scheduler.engine, step, firsts, time)

    def closed(self, request: Request) -> None:
        if request.reason == "length" and (limit := context_limit(self._scheduler.descriptions.get("settings", {}))):
            request.is_runaway = request.has_run_to(limit)
        if request.is_runaway:
            self._totals.faulty_outputs["runaway"] += 1
            self._totals.tokens["runaway"] += request.output_tokens or 0
