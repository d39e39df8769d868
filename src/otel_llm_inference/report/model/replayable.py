"""A recording as a scenario to replay, or the reason why it cannot be one."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from otel_llm_inference.report.model import jobs, scheduler_limits, window_edges
from otel_llm_inference.report.model.recorded import Engine, Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import EngineKey, Step
from otel_llm_inference.schema import attr, span
from otel_llm_inference.tuning.inputs import Scenario, Slowdown

MAX_MISSING_SHARE = 0.02  # of requests. So little load moves no latency by more than a replay's own error
_MAX_PAUSED_STEPS, _MIN_PAUSED_SHARE = 2, 0.9  # either makes a slowdown a pause, and not a slower pace


class NotReplayable(Exception):
    """A replay of the recording would mislead. The message is a sentence for the user that says why."""


@dataclass(frozen=True)
class Replayable:
    """The load of one engine, with its settings and its cost model."""

    scenario: Scenario
    requests: list[Request]  # one for each of the scenario's jobs
    engine: Engine  # the busiest, if there are several
    engines: int  # that had requests in the same time. All have the same settings
    waits_for_answers: bool  # clients seemed to send a request only once an earlier one had ended
    is_offline: bool  # a program used the engine as a library, with no API server
    most_blocks: int | None = None  # that the device has memory for, counted as `Limits.blocks` is
    # Otherwise jobs share only what they found in the cache, and a larger or newly enabled cache cannot be predicted.
    knows_sharing: bool = False
    slowdowns: Sequence[Slowdown] = ()  # of the engine's steps, in seconds from the first arrival
    steps: Sequence[Step] = ()  # those of the engine that were traced

    def with_cost_scaled(self, factor: float) -> "Replayable":
        cost = self.scenario.cost
        times, prices = [each * factor for each in cost.times], {name: it * factor for name, it in cost.prices.items()}
        scaled = structs.replace(cost, times=times, prices=prices)
        return replace(self, scenario=structs.replace(self.scenario, cost=scaled))


def of(recorded: Recorded) -> Replayable:
    """Raise `NotReplayable` if the recording lacks what a replay needs, or has what it does not model."""
    if window_edges.backlog(recorded.requests):
        recorded = recorded.read_with_lead_in() or recorded
    counts = Counter(each.engine for each in recorded.requests if each.engine in recorded.engines and each.phases)
    if not counts:
        raise NotReplayable("The recording has no traces of requests that reached an engine's scheduler.")
    key = counts.most_common(1)[0][0]
    engine = recorded.engines[key]
    seen = [each for each in recorded.requests if each.engine == key and each.phases]
    if why := _unlike(recorded, [*counts]) or scheduler_limits.unmodelled(recorded, key) or _missing(recorded, seen):
        raise NotReplayable(why)
    if engine.cost is None:
        raise NotReplayable(
            "The recording has no cost model, which an engine sends at its end, or every ten minutes, "
            "once it has run 100 steps, and 30 that nothing slowed. Record a longer run, or one on a quieter host."
        )
    if not any(map(jobs.was_served, requests := [*filter(jobs.is_load, seen)])):
        raise NotReplayable("No request in the recording generated a token and succeeded.")
    limits = scheduler_limits.of(recorded, key)
    return Replayable(
        Scenario(jobs.of(requests, scheduler_limits.priorities(engine, requests)), limits, engine.cost),
        requests,
        engine,
        _engines_beside(recorded, requests, counts),
        jobs.is_closed_loop([each for each in recorded.requests if each.phases]),
        not recorded.metered.has_server,
        scheduler_limits.most_blocks(recorded, key),
        any(each.prefix_tokens is not None for each in requests),
        _slowdowns(recorded, key, requests[0].start),
        [each for each in recorded.steps if each.engine == key],
    )


def _slowdowns(recorded: Recorded, key: EngineKey, origin: int) -> list[Slowdown]:
    """One with no steps was the API server's, and is in each job's own server time."""
    found = []
    for each in recorded.spans(span.SLOWDOWN):
        steps, lost = each.attributes.integer(attr.SLOWDOWN_STEPS), each.attributes.number(attr.LOST_SECONDS)
        if each.engine == key and steps and lost:
            is_pause = steps <= _MAX_PAUSED_STEPS or lost >= _MIN_PAUSED_SHARE * each.seconds
            found.append(Slowdown((each.start - origin) / 1e9, (each.end - origin) / 1e9, lost, is_pause))
    return found


def _engines_beside(recorded: Recorded, requests: list[Request], engines: Container[EngineKey]) -> int:
    """An engine that replaced another was never its replica."""
    first, last = requests[0].start, requests[-1].start
    return len({each.engine for each in recorded.requests if first <= each.start <= last and each.engine in engines})


def _unlike(recorded: Recorded, keys: list[EngineKey]) -> str | None:
    engines = [recorded.engines[key] for key in keys]
    if len({(each.name, each.model) for each in engines}) > 1:
        return "The recording has several different engines or models, and a replay takes one at a time."
    settings = [{it for it in each.settings if not it.startswith("seed=")} for each in engines if each.settings]
    if settings and (odd := set.union(*settings) - set.intersection(*settings)):
        names = ", ".join(sorted({each.partition("=")[0] for each in odd}))
        return f"The recording's engines differ in their settings ({names}), and a replay takes one at a time."
    return None


def _missing(recorded: Recorded, requests: list[Request]) -> str | None:
    census = recorded.census
    if census.untraced > MAX_MISSING_SHARE * census.total:
        traced = census.total - census.untraced
        return f"Only {traced:,} of {census.total:,} requests were traced, and a replay needs all of the load."
    if recorded.may_be_sample:
        return "The recording has no metrics to show that its traces are all of the requests."
    lost = sum(each.incomplete for each in requests) + recorded.metered.dropped.get("request_lost", 0)
    if lost > MAX_MISSING_SHARE * len(requests):
        return f"Events of {lost:,} requests were lost, so their load is not known."
    return None
