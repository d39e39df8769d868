"""Recorded slowdowns in a replay: the engine's clock runs slowly while one lasts."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from otel_llm_inference.tuning.inputs import Replayed, Scenario, Slowdown

_MOST_LOST = 0.999  # of a slowdown's time. A clock that stood still could not be read backwards


def through(slowdowns: Sequence[Slowdown], scenario: Scenario, replay: Callable[[Scenario], Replayed]) -> Replayed:
    """Replay by the engine's clock, and give the times of first and last tokens by the wall's."""
    wall: list[float] = []
    engine: list[float] = []
    lost = 0.0
    for start, end, seconds in sorted(slowdowns):
        if (start := max([start, *wall[-1:]])) < end:
            wall += start, end
            engine += start - lost, end - (lost := lost + min(seconds, _MOST_LOST * (end - start)))
    jobs = []
    for job in scenario.jobs:
        arrival, ready = (_read(each, wall, engine) for each in (job.arrival, job.arrival + job.to_engine))
        jobs.append(replace(job, arrival=arrival, to_engine=ready - arrival))
    found = replay(replace(scenario, jobs=jobs))
    for at, job in enumerate(jobs):
        for times, in_server in (found.first_token, job.to_first_token), (found.end, job.to_end):
            times[at] = _read(times[at] - in_server, engine, wall) + in_server
    return found


def _read(time: float, ours: Sequence[float], theirs: Sequence[float]) -> float:
    """That time on the other clock. The lists have the moments at which either clock changes its pace."""
    if not (at := bisect_right(ours, time)):
        return time
    pace = (theirs[at] - theirs[at - 1]) / (ours[at] - ours[at - 1]) if at < len(ours) else 1
    return theirs[at - 1] + (time - ours[at - 1]) * pace
