"""Predictions for one recording, each made only where the replay can be trusted."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from otel_llm_inference.report.analysis.tuning import workload
from otel_llm_inference.report.analysis.tuning.outcome import DURATION, TPOT, TTFT, Outcome
from otel_llm_inference.report.analysis.tuning.recorded_pace import RecordedPace
from otel_llm_inference.report.analysis.tuning.settings import Changes, Settings
from otel_llm_inference.report.model import window_edges
from otel_llm_inference.report.model.distribution import percentile
from otel_llm_inference.report.model.figures.latency import Kind
from otel_llm_inference.report.model.jobs import was_served
from otel_llm_inference.report.model.replayable import NotReplayable, Replayable
from otel_llm_inference.report.wording import counted, precise, share
from otel_llm_inference.tuning.inputs import Job, Limits, PaceChange, Replayed, Scenario
from otel_llm_inference.tuning.replay import replay

MIN_REQUESTS = 20  # fewer give no p95
SEARCHED_REQUESTS = 600  # a search replays them a hundred times
PREDICTED_REQUESTS = 20_000
MAX_REACH = 8  # times the most work that the cost model has seen in a step
_MAX_SHARE_BEYOND = 0.1  # of step time
_MAX_DOUBT = 0.1  # of step time, which is as much as a search's margin allows for
_MIN_NAMED_MISFIT = 0.05  # of step time
# How far the unchanged replay may be from the recording: a share, or else so many seconds.
_TOLERANCES = {TTFT: (0.25, 0.05), TPOT: (0.15, 0.0005), DURATION: (0.15, 0.05)}


class Check(NamedTuple):
    """One figure of the unchanged replay, beside what was recorded."""

    kind: Kind
    percent: float
    recorded: float
    replayed: float

    @property
    def error(self) -> float:
        return self.replayed / self.recorded - 1

    @property
    def has_passed(self) -> bool:
        most, seconds = _TOLERANCES[self.kind]
        return abs(self.error) <= most or abs(self.replayed - self.recorded) <= seconds


class Predictor:
    """The replays of one recording's load, or of its busiest stretch. What gives no figure raises `NotReplayable`."""

    def __init__(self, source: Replayable, size: int) -> None:
        self.source, self.settings = source, Settings(source)
        self._jobs, self.requests = workload.busiest(source, size)
        if (count := len(self.requests)) < MIN_REQUESTS:
            few = f"Only {counted(count, 'request')} succeeded"
            if any(each.is_at_edge for each in source.requests):
                few = f"The window is too short: {counted(count, 'request')} succeeded clear of its edges"
            raise NotReplayable(f"{few}, and a prediction takes {MIN_REQUESTS}.")
        self._outcomes: dict[tuple[Limits, float, int], Outcome] = {}
        self._usual_outcomes: dict[tuple[Limits, float, int], Outcome] = {}
        self.longest_prompt = max(each.prompt_tokens for each in self._jobs)
        self.recorded = Outcome.recorded(self.requests)
        self._capacities: dict[Limits, float | None] = {}
        self._run_backtest([])
        # On a shared host the slowest steps raise the mean, and a request's time is the sum of its steps.
        if (skew := self._recorded_pace.skew(self.backtest.replays[0].busy)) > 1:
            self.source = source.with_cost_scaled(skew)
            del self._recorded_pace
            self._run_backtest([])
        self._pace_caution: str | None = None
        # A slower pace may not come again, so replays have it only if the recording cannot be reproduced without.
        if not self._is_reproduced:
            self._follow_recorded_pace(skew)

    @property
    def _is_reproduced(self) -> bool:
        return all(each.has_passed for each in self.checks)

    @cached_property
    def _recorded_pace(self) -> RecordedPace:
        first = next(each for each in self._jobs if each.is_measured)
        origin = self.requests[0].start - round(first.arrival * 1e9)
        return RecordedPace(self.source, origin, first.arrival + self.recorded.throughput.seconds)

    def _follow_recorded_pace(self, skew: float) -> None:
        recorded, busy = self._recorded_pace, self.backtest.replays[0].busy
        if changes := recorded.of_slowdowns(skew):
            self._run_backtest(changes)
            self._pace_caution = (
                f"Every replay keeps the slowdowns that cost the run {precise(recorded.lost)}. "
                "A run without them would do better."
            )
        if not self._is_reproduced and (changes := recorded.of_drift(busy)):
            self._run_backtest(changes)
            factors = sorted(each.factor for each in changes if each.factor)
            self._pace_caution = (
                f"The engine's pace drifted: decode steps took from {percentile(factors, 5):.1f} to "
                f"{percentile(factors, 95):.1f} times their usual time. Every replay keeps that, but another run will "
                "drift in its own way."
            )

    def _run_backtest(self, pace: Sequence[PaceChange]) -> None:
        self.pace = pace
        self.backtest = self._run(limits := self.settings.limits({}), 1, 1, pace)
        self._outcomes = {(limits, 1, 1): self.backtest}
        self.pace = self.backtest.replays[0].pace  # now by progress, so that every replay slows the same requests
        self.checks = [it for kind in _TOLERANCES for percent in (50, 95) if (it := self.check(kind, percent))]

    def check(self, kind: Kind, percent: float) -> Check | None:
        recorded = self.recorded.percentile(kind, percent)
        return Check(kind, percent, recorded, self.backtest.percentile(kind, percent)) if recorded else None

    def verify(self, also: Sequence[Check] = ()) -> None:
        """Decide whether the replay can be trusted. Every predicted figure asks this first."""
        if failed := [each for each in (*self.checks, *also) if not each.has_passed]:
            worst = max(failed, key=lambda each: abs(each.error))
            raise NotReplayable(
                f"A replay of the unchanged run gives a {worst.kind.label} p{worst.percent:g} of "
                f"{precise(worst.replayed)}, but it was {precise(worst.recorded)}. {self._unmodelled()}"
            )

    def _unmodelled(self) -> str:
        spent: Counter[str] = Counter()
        for request in self.requests:
            spent.update(request.parts)
        if any(each.pause for each in self.pace):  # the replay has the compiles
            del spent["compile"]
        for part, what in ("compile", "Compiles"), ("slowdown", "Slowdowns"):
            if spent[part] > spent.total() / 50:
                how = "only approximates them" if part == "slowdown" and self.pace else "has none"
                return f"{what} took {share(spent[part], spent.total())} of requests' time, and a replay {how}."
        if (unserved := sum(not was_served(each) for each in self.source.requests)) > len(self.requests) / 10:
            return f"{unserved:,} requests failed or were aborted, and a replay does not model when."
        if sum(each.is_at_edge for each in self.source.requests) > len(self.requests) / 10:
            return "The window lacks requests that shared the engine and its cache with these. Choose a longer one."
        if (pace := self._recorded_pace.mean_decode_pace) and abs(pace - 1) > _MIN_NAMED_MISFIT:
            return f"On average, decode steps took {pace:.2f} times as long as the cost model says."
        return "Something that a replay does not model set the pace."

    def predict(self, changes: Changes, load: float = 1, replicas: int = 1) -> Outcome:
        self.verify()
        _check_reach((found := self._outcome(changes, load, replicas)).replays)
        return found

    def _outcome(self, changes: Changes, load: float, replicas: int) -> Outcome:
        if (key := (self.settings.limits(changes), load, replicas)) not in self._outcomes:
            found = self._run(*key, self.pace)
            if self.pace:
                found.keep_slowed(self.at_usual_pace(changes, load, replicas), self.backtest, self.at_usual_pace({}))
            self._outcomes[key] = found
        return self._outcomes[key]

    def at_usual_pace(self, changes: Changes, load: float = 1, replicas: int = 1) -> Outcome:
        """What `predict` would give without the recorded slowdowns and drift."""
        self.verify()
        if (key := (self.settings.limits(changes), load, replicas)) not in self._usual_outcomes:
            self._usual_outcomes[key] = self._run(*key, ())
        return self._usual_outcomes[key]

    def _run(self, limits: Limits, load: float, replicas: int, pace: Sequence[PaceChange]) -> Outcome:
        spread = workload.spread(self._jobs, load, replicas)
        return Outcome.replayed([(jobs, self._replay(jobs, limits, pace)) for jobs in spread])

    def _replay(self, jobs: Sequence[Job], limits: Limits, pace: Sequence[PaceChange]) -> Replayed:
        try:
            return replay(Scenario(jobs, limits, self.source.scenario.cost, pace))
        except ValueError as error:  # a request does not fit these limits
            raise NotReplayable(str(error)) from error

    @cached_property
    def arrival_rate(self) -> float:
        """Requests a second, from the first measured arrival to the last. A window has only some of the others."""
        first, *_, last = (at for at, each in enumerate(self._jobs) if each.is_measured)
        return (last - first) / max(1e-6, self._jobs[last].arrival - self._jobs[first].arrival)

    def capacity(self, changes: Changes) -> float | None:
        """The requests a second that one engine serves from an endless queue, if its steps stay within reach.

        It is the time that a second helping of the load adds, since that leaves out filling and draining the batch.
        """
        self.verify()
        if (limits := self.settings.limits(changes)) not in self._capacities:
            self._capacities[limits] = self._capacity(limits)
        return self._capacities[limits]

    def _capacity(self, limits: Limits) -> float | None:
        times = math.ceil(min(limits.slots, SEARCHED_REQUESTS) / len(self._jobs))
        try:
            runs = [self._replay(workload.all_at_once(self._jobs, times * each), limits, self.pace) for each in (1, 2)]
            _check_reach(runs)
        except NotReplayable:
            return None
        added = max(runs[1].end) - max(runs[0].end)
        return times * len(self._jobs) / added if added > 0 else None

    def cautions(self, changes: Changes, load: float, replicas: int) -> Iterator[str]:
        if self.source.waits_for_answers:
            yield (
                "Clients seemed to wait for an answer before they sent the next request. A replay keeps their arrival "
                "times, so it overstates what a faster engine wins them, and what a slower one loses."
            )
        if (queued := window_edges.backlog(self.source.requests)) > len(self.requests) / 100:
            yield (
                f"The window begins with {counted(queued, 'request')} in the queue, which a prediction serves first. "
                "For a change's lasting effect, choose a window that begins before the queue did."
            )
        yield from self.settings.side_effects(changes)
        if self._pace_caution:
            yield self._pace_caution
        if caution := self.settings.sharing_caution(changes, load, replicas):
            yield caution
        elif replicas > 1 and self.backtest.cached_tokens:
            yield "Requests go to replicas in turn, and each has its own prefix cache. Sticky routing would hit more."


def _check_reach(replays: Sequence[Replayed]) -> None:
    beyond = sum(seconds for each in replays for reach, seconds in each.reach.items() if reach > MAX_REACH)
    if beyond > _MAX_SHARE_BEYOND * (busy := sum(each.busy for each in replays)):
        raise NotReplayable(
            f"In {share(beyond, busy)} of the time, steps would have over {MAX_REACH} times the work of any that was "
            "recorded. Record a heavier load, or try a smaller change."
        )
    if (doubt := sum(each.doubt for each in replays)) > _MAX_DOUBT * busy:
        raise NotReplayable(
            "The recorded steps are too small to show what larger ones cost, so step time could be off by "
            f"{share(doubt, busy)}. Try a smaller change, or record with larger steps."
        )
