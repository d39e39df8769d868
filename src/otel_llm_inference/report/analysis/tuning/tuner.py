"""The answer to one question about a recording: what a change would do, or which change would meet objectives."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

from otel_llm_inference.report.analysis import balancing
from otel_llm_inference.report.analysis.objectives import Objective
from otel_llm_inference.report.analysis.tuning import search
from otel_llm_inference.report.analysis.tuning.goals import Targets
from otel_llm_inference.report.analysis.tuning.outcome import Outcome
from otel_llm_inference.report.analysis.tuning.overload import (
    MAX_UTILISATION,
    MIN_OVERLOAD,
    falls_behind,
    utilisation_after,
)
from otel_llm_inference.report.analysis.tuning.predictor import PREDICTED_REQUESTS, SEARCHED_REQUESTS, Predictor
from otel_llm_inference.report.analysis.tuning.search import Headroom, Search, Trial
from otel_llm_inference.report.analysis.tuning.settings import Changes, as_flags
from otel_llm_inference.report.model import replayable
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.replayable import NotReplayable
from otel_llm_inference.report.wording import rate


class Question(NamedTuple):
    """What is asked. With nothing set, it asks for the best balance of TTFT and TPOT."""

    changes: Changes = MappingProxyType({})
    load: float = 1
    replicas: int = 1
    objectives: Sequence[Objective] = ()

    @property
    def is_open(self) -> bool:
        return not (self.changes or self.objectives) and self.load == self.replicas == 1


@dataclass
class Plan:
    """Settings and replicas, with their predicted outcome. What takes further replays is computed when it is read."""

    predictor: Predictor
    changes: Changes
    load: float
    replicas: int
    outcome: Outcome
    targets: Targets
    out_of_reach: Changes | None = None  # settings that might need fewer replicas, but have no prediction

    @cached_property
    def headroom(self) -> Headroom | None:
        if not self.targets.objectives:
            return None
        return search.headroom(self.predictor, self.changes, self.replicas, self.targets, self.load)

    @cached_property
    def capacity(self) -> float | None:
        """Requests a second, of all replicas."""
        return (each := self.predictor.capacity(self.changes)) and each * self.replicas

    @property
    def is_narrow(self) -> bool:
        return self.targets.are_met(self.outcome) and bool(self.targets.shortfall(self.outcome))

    def cautions(self) -> Iterator[str]:
        predictor = self.predictor
        if self.out_of_reach:
            yield (
                "Fewer replicas may be enough: the recorded steps are too small to predict how they would do with "
                f"{as_flags(self.out_of_reach)}. Record the engine with that under load, and ask again."
            )
        yield from predictor.cautions(self.changes, self.load, self.replicas)
        if self.is_narrow:
            yield "The objectives are met by less than the prediction's margin of error."
        if predictor.source.is_offline or predictor.source.waits_for_answers or not self.capacity:
            return
        if (most := self.capacity / predictor.arrival_rate) < self.load:
            yield (
                f"Requests arrive faster than the {rate(self.capacity)} a second that can be served, so the queue "
                "would keep growing in a longer run."
            )
        elif self.headroom and self.headroom.load > most:
            yield f"Above {most:.2f} times the load, the queue would keep growing in a longer run."


@dataclass
class Answer:
    """A plan, or the reason why there is none."""

    question: Question
    predictor: Predictor | None = None  # if the recording can be replayed at all
    plan: Plan | None = None
    no_prediction: str | None = None
    closest: Trial | None = None  # on the replicas that were asked for, if no setting meets the objectives there
    trade: list[Trial] = field(default_factory=list)

    @property
    def meets_objectives(self) -> bool | None:
        """Whether any settings do so on the replicas that were asked for."""
        return self.closest is None if self.plan and self.question.objectives else None


def answer(recorded: Recorded, question: Question) -> Answer:
    """Raises `BadSetting` for a value that the engine would refuse."""
    # A search would find that the busy one needs a replica, which is there already.
    if recorded.imbalance.is_main_cause and (question.is_open or question.objectives):
        return Answer(question, no_prediction=f"{balancing.described(recorded)} {balancing.advice(recorded)}")
    size = SEARCHED_REQUESTS if question.is_open or question.objectives else PREDICTED_REQUESTS
    try:
        predictor = Predictor(replayable.of(recorded), size)
    except NotReplayable as error:
        return Answer(question, no_prediction=str(error))
    return solve(predictor, question)


def solve(predictor: Predictor, question: Question) -> Answer:
    changes, load, replicas, objectives = question
    changes = predictor.settings.normalised(changes)
    question = question._replace(changes=changes)
    found, targets = Answer(question, predictor), Targets(predictor, objectives)
    try:
        predictor.settings.limits(changes)  # a bad value is the first thing to say
        predictor.verify(targets.missed_checks)
        looking = Search(predictor, targets, changes, load, replicas)
    except NotReplayable as error:
        found.no_prediction = str(error)
        return found
    out_of_reach = None
    if question.is_open:
        replicas, trial = balanced(predictor, targets, looking)
        found.trade = looking.trade()
    elif not targets.are_met((trial := looking.meeting()).outcome):
        found.closest = trial  # which is no advice, since it may give up anything to come a little nearer
        replicas, trial = _with_more_replicas(predictor, question, targets, trial.changes) or (replicas, looking.start)
        out_of_reach = looking.out_of_reach() if replicas > question.replicas else None
    found.plan = Plan(predictor, trial.changes, load, replicas, trial.outcome, targets, out_of_reach)
    return found


def balanced(predictor: Predictor, targets: Targets, on_one: Search) -> tuple[int, Trial]:
    """The replicas and settings that serve the recorded load best. More are taken only if one cannot keep up."""
    trial = on_one.balanced()
    if (load := utilisation_after(predictor, *trial, on_one.by_throughput())) > MIN_OVERLOAD:
        replicas = min(search.MAX_REPLICAS, math.ceil(load / MAX_UTILISATION))
        with suppress(NotReplayable):
            return replicas, Search(predictor, targets, {}, 1, replicas).balanced()
    return 1, trial


def _with_more_replicas(
    predictor: Predictor, question: Question, targets: Targets, closest: Changes
) -> tuple[int, Trial] | None:
    """The fewest that meet the objectives. A search for each number would take too long, so two settings find it."""

    def suffices(changes: Changes, replicas: int) -> bool:
        with suppress(NotReplayable):
            outcome = predictor.predict(changes, question.load, replicas)
            return targets.are_met(outcome) and not falls_behind(predictor, changes, outcome, question.load, replicas)
        return False

    def is_enough(replicas: int) -> bool:
        return suffices(closest, replicas) or suffices(question.changes, replicas)

    def best_on(replicas: int) -> Trial | None:
        with suppress(NotReplayable):
            trial = Search(predictor, targets, question.changes, question.load, replicas).meeting(closest)
            return trial if suffices(trial.changes, replicas) else None
        return None

    if not (count := search.fewest_replicas(is_enough, question.replicas)):
        return None
    found = [(it, best_on(it)) for it in range(max(question.replicas + 1, count - 1), count + 1)]
    for replicas, trial in found:
        if trial and not targets.shortfall(trial.outcome):
            return replicas, trial
    if (trial := best_on(count + 1)) and not targets.shortfall(trial.outcome):
        return count + 1, trial
    return next(((replicas, trial) for replicas, trial in found if trial), None)
