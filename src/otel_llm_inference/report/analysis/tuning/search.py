"""Finds the fewest and smallest changes that reach a goal, the load that they bear, and the replicas needed."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple

from otel_llm_inference.report.analysis.tuning import goals
from otel_llm_inference.report.analysis.tuning.goals import Targets
from otel_llm_inference.report.analysis.tuning.outcome import TPOT, TTFT, Outcome
from otel_llm_inference.report.analysis.tuning.overload import falls_behind
from otel_llm_inference.report.analysis.tuning.predictor import Predictor
from otel_llm_inference.report.analysis.tuning.settings import BadSetting, Changes
from otel_llm_inference.report.model.replayable import NotReplayable

MAX_REPLICAS = 64
MIN_LOAD, MAX_LOAD = 1 / 64, 64
_ROUNDS = 3
_HOPELESS = 1.5  # a rise in cost after which a setting is moved no further that way
_MAX_PAIRS = 24
_LOAD_PRECISION = 1.02
_ALIKE = 1.05
_MAX_CAPACITIES = 6  # each takes as long as three replays
_SUSPECT_SHARE = 0.9  # of the throughput. Less may mean that the engine no longer keeps up
_MAX_TRADED = 20  # times the lowest TTFT. Nobody would give more for TPOT

Cost = Callable[[Outcome], float]


class Trial(NamedTuple):
    """Settings that were replayed, with what they gave."""

    changes: Changes
    outcome: Outcome


class Headroom(NamedTuple):
    """The load, as a multiple of the recorded one, up to which objectives are met."""

    load: float
    is_at_least: bool = False  # a heavier load could not be predicted


class Search:
    """A search of the settings that are not pinned, at one load and number of replicas."""

    def __init__(
        self, predictor: Predictor, targets: Targets, pinned: Changes, load: float = 1, replicas: int = 1
    ) -> None:
        self._predictor, self._targets = predictor, targets
        self._pinned, self._load, self._replicas = pinned, load, replicas
        self._ladders = {name: it for name, it in predictor.settings.ladders().items() if name not in pinned}
        self.start = Trial(pinned, predictor.predict(pinned, load, replicas))
        self._trials = [self.start]

    def _try(self, changes: Changes) -> Trial | None:
        kept = {name: it for name, it in changes.items() if name in self._pinned or it != self._ladders[name][0]}
        try:
            found = Trial(kept, self._predictor.predict(kept, self._load, self._replicas))
        except (BadSetting, NotReplayable):
            return None
        if self._targets.objectives and kept != self._pinned and self._overloads(found):
            return None
        self._trials.append(found)
        return found

    def _overloads(self, trial: Trial) -> bool:
        """One slot gives the best TPOT, but an objective is not met by letting the queue grow without end."""
        served, before = (each.outcome.throughput.requests_per_second for each in (trial, self.start))
        is_suspect = self._targets.are_met(trial.outcome) or (served < _SUSPECT_SHARE * before and self._keeps_up)
        return is_suspect and falls_behind(self._predictor, *trial, self._load, self._replicas)

    @cached_property
    def _keeps_up(self) -> bool:
        return not falls_behind(self._predictor, *self.start, self._load, self._replicas)

    def _place(self, changes: Changes, name: str) -> int:
        now, values = self._ladders[name]
        return values.index(int(changes.get(name, now)))

    def _size(self, trial: Trial) -> tuple[int, int]:
        moves = [abs(self._place(trial.changes, name) - self._place({}, name)) for name in self._ladders]
        return sum(map(bool, moves)), sum(moves)

    def _along(self, trial: Trial, name: str, cost: Cost) -> Iterator[Trial]:
        """Tries every second value of one setting, and then those beside the best.

        It goes on past worse values, since a smaller step often costs TPOT before a much smaller one wins it.
        """
        at, values = self._place(trial.changes, name), self._ladders[name][1]
        best = trial
        for way in range(at + 2, len(values) + 1, 2), range(at - 2, -2, -2):
            last = trial
            for changes in ({**trial.changes, name: values[max(0, min(it, len(values) - 1))]} for it in way):
                if self._can_matter(last, changes) and (found := self._try(changes)):
                    yield (last := found)
                    best = min(best, found, key=lambda each: cost(each.outcome))
                    if cost(found.outcome) > cost(best.outcome) + _HOPELESS or not cost(best.outcome):
                        break
        at = self._place(best.changes, name)
        for changes in ({**trial.changes, name: value} for value in values[max(0, at - 1) : at + 2]):
            if self._can_matter(best, changes) and (found := self._try(changes)):
                yield found

    def _can_matter(self, trial: Trial, changes: Changes) -> bool:
        """A limit that is not reached, before or after, changes nothing."""
        try:
            old, new = map(self._predictor.settings.limits, (trial.changes, changes))
        except BadSetting:
            return False
        if old.slots != new.slots:
            return min(old.slots - 1, new.slots) < max(each.most_running for each in trial.outcome.replays)
        if old.chunk != new.chunk:
            return min(filter(None, (old.chunk, new.chunk))) < min(new.budget, self._predictor.longest_prompt)
        return True

    def _descend(self, trial: Trial, cost: Cost, rounds: int = _ROUNDS) -> Trial:
        for _ in range(rounds):
            if not cost(trial.outcome):
                break
            moved = [found for name in self._ladders for found in self._along(trial, name, cost)]
            best = min(moved, key=lambda each: (cost(each.outcome), self._size(each)), default=trial)
            if cost(best.outcome) > cost(trial.outcome) - 0.01 and cost(best.outcome):
                break
            trial = best
        return trial

    def _shrunk(self, is_enough: Callable[[Outcome], bool]) -> Trial:
        """The smallest of the trials that are enough, with each setting moved as far back as it can be."""
        trial = min((each for each in self._trials if is_enough(each.outcome)), key=self._size)
        for name, (_, values) in self._ladders.items():
            home, at = self._place({}, name), self._place(trial.changes, name)
            nearer = (self._try({**trial.changes, name: values[it]}) for it in range(home, at, 1 if at > home else -1))
            trial = next((each for each in nearer if each and is_enough(each.outcome)), trial)
        return trial

    def meeting(self, hint: Changes | None = None) -> Trial:
        """The least change that meets the targets with their margins, or else what comes nearest.

        With a hint of where to start, it looks less widely.
        """
        targets = self._targets
        hinted = self._try(hint) if hint and targets.shortfall(self.start.outcome) else None
        best = min(self.start, hinted or self.start, key=lambda each: targets.shortfall(each.outcome))
        best = self._descend(best, targets.shortfall, _ROUNDS if hint is None else 1)
        if hint is None and 0 < targets.shortfall(best.outcome) < _HOPELESS:
            best = self._descend(self._best_of_pairs(best, targets.shortfall), targets.shortfall, 1)
        if not (least := targets.shortfall(best.outcome)):
            return self._shrunk(lambda outcome: not targets.shortfall(outcome))
        if any(targets.are_met(each.outcome) for each in self._trials):
            least = min(targets.shortfall(each.outcome) for each in self._trials if targets.are_met(each.outcome))
            # With so little margin, more of it is worth a larger change.
            return self._shrunk(lambda it: targets.are_met(it) and targets.shortfall(it) <= least + 0.01)
        return self._shrunk(lambda outcome: targets.shortfall(outcome) <= least + 0.05)

    def out_of_reach(self) -> Changes | None:
        """The next larger setting after the trial that came nearest, if the recording cannot predict it."""
        best = min(self._trials, key=lambda each: self._targets.shortfall(each.outcome))
        for name, (_, values) in self._ladders.items():
            for value in values[self._place(best.changes, name) + 1 :][:1]:
                if self._can_matter(best, changes := {**best.changes, name: value}):
                    try:
                        self._predictor.predict(changes, self._load, self._replicas)
                    except NotReplayable:
                        return changes
        return None

    def _best_of_pairs(self, best: Trial, cost: Cost) -> Trial:
        """Two settings may help only together, as when more slots cost TPOT and a smaller step wins it back."""
        moves = (
            {first: self._place(best.changes, first) + one, second: self._place(best.changes, second) + other}
            for one, other in product((2, -2, -4, 4), repeat=2)
            for first, second in combinations(self._ladders, 2)
        )
        within = [each for each in moves if all(0 <= at < len(self._ladders[name][1]) for name, at in each.items())]
        for move in within[:_MAX_PAIRS]:
            found = self._try({**best.changes, **{name: self._ladders[name][1][at] for name, at in move.items()}})
            if found and not cost(found.outcome):
                return found
        return min(self._trials, key=lambda each: cost(each.outcome))

    def balanced(self) -> Trial:
        """The least change that wins nearly all there is to win within the targets, or none if that is little."""

        def cost(outcome: Outcome) -> float:
            return goals.balance(outcome, self._predictor.source.is_offline) + 1000 * self._targets.shortfall(outcome)

        least = cost(self._descend(self.start, cost).outcome)
        if least > (before := cost(self.start.outcome)) - goals.WORTHWHILE:
            return self.start
        return self._shrunk(lambda outcome: cost(outcome) <= min(least + goals.NEGLIGIBLE, before - goals.WORTHWHILE))

    def by_throughput(self) -> list[Changes]:
        """A few of the trials, evenly spread from the one that served fastest down to no change."""

        def served(trial: Trial) -> float:
            return trial.outcome.throughput.requests_per_second

        faster = sorted((each for each in self._trials if served(each) > served(self.start)), key=served, reverse=True)
        distinct = [*{round(math.log(served(each), _ALIKE)): each for each in faster}.values()]
        return [each.changes for each in (*distinct[:: 1 + len(distinct) // _MAX_CAPACITIES], self.start)]

    def trade(self) -> list[Trial]:
        """The trials that no other beats in both TTFT and TPOT, from the lowest TTFT up. Near ties go to the least."""

        def figures(trial: Trial) -> tuple[float, float]:
            return trial.outcome.percentile(TTFT, 95), trial.outcome.percentile(TPOT, 95)

        def is_covered(trial: Trial, others: list[Trial], slack: float) -> bool:
            ttft, tpot = figures(trial)
            return any(a <= ttft * slack and b <= tpot * slack for a, b in map(figures, others))

        # The balance gives up on a setting that costs too much TTFT, though it may still be the way to a lower TPOT.
        further = [it for name in self._ladders for it in self._along(self.start, name, lambda outcome: 1)]
        most_ttft = _MAX_TRADED * min(figures(each)[0] for each in self._trials)
        front: list[Trial] = []
        for trial in sorted([*self._trials, *further], key=self._size):
            if figures(trial)[0] <= max(most_ttft, figures(self.start)[0]) and not is_covered(trial, front, _ALIKE):
                front = [*(each for each in front if not is_covered(each, [trial], _ALIKE)), trial]
        return sorted(front, key=figures)


def headroom(predictor: Predictor, changes: Changes, replicas: int, targets: Targets, load: float) -> Headroom | None:
    """Starts from a load near the answer. None if the objectives are missed even on an idle engine."""
    low, high, is_at_least = 0.0, math.inf, True
    while high > low * _LOAD_PRECISION and MIN_LOAD <= load <= MAX_LOAD:
        try:
            if targets.are_met(predictor.predict(changes, load, replicas)):
                low = load
            else:
                high, is_at_least = load, False
        except NotReplayable:
            high, is_at_least = load, True
        load = low * 2 if high == math.inf else math.sqrt(low * high) or high / 2
    return Headroom(low, is_at_least) if low else None


def fewest_replicas(is_enough: Callable[[int], bool], more_than: int) -> int | None:
    """Doubles and then halves, since more replicas never serve worse."""
    low, high = more_than, min(MAX_REPLICAS, more_than * 2)
    while low < high and not is_enough(high):
        low, high = high, min(MAX_REPLICAS, high * 2)
    if low >= high:
        return None
    while high - low > 1:
        low, high = (low, middle) if is_enough(middle := (low + high) // 2) else (middle, high)
    return high
