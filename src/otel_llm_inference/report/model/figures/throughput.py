"""Output tokens a second. No record has each token's time, so they are spread over the time in which steps ran."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import median_low
from typing import NamedTuple

from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import EngineKey, Span, Step
from otel_llm_inference.schema import attr, span

LONG_STEP_FACTOR = 4  # times its engine's median step
# Shorter steps in the sample stand for untraced neighbours like them, so a pause for each would be a false dip.
LONG_SAMPLED_STEP_SECONDS = 0.25


class Pause(NamedTuple):
    """A time in which an engine gave no tokens, or gave them more slowly."""

    engine: EngineKey
    start: int
    end: int
    pace: float = 0  # as a share of the usual


class _RunningTime:
    """One engine's clock, which runs at the pace of its slowest current pause."""

    def __init__(self, paused: Iterable[Pause], origin: int) -> None:
        changes = sorted((time, each.pace, it) for each in paused for time, it in ((each.start, 1), (each.end, -1)))
        self._times = [min(origin, changes[0][0]) if changes else origin]
        self._readings, self._paces = [0.0], [1.0]
        current: Counter[float] = Counter()
        for time, pace, change in changes:
            self._readings.append(self.at(time))
            self._times.append(time)
            current[pace] += change
            if not current[pace]:
                del current[pace]
            self._paces.append(min(current, default=1.0))

    def at(self, time: int) -> float:
        last = (bisect_right(self._times, time) or 1) - 1
        return self._readings[last] + (time - self._times[last]) * self._paces[last]


def pauses(steps: Sequence[Step], incidents: Iterable[Span]) -> Iterator[Pause]:
    """Those of long steps, and of these compiles, stalls and slowdowns."""
    by_engine: defaultdict[EngineKey, list[Step]] = defaultdict(list)
    for step in steps:
        by_engine[step.engine].append(step)
    for engine, own in by_engine.items():
        usual = median_low([each.seconds for each in own if each.is_typical] or [each.seconds for each in own])
        for each in own:
            stands_out = not each.is_typical or each.seconds >= LONG_SAMPLED_STEP_SECONDS
            if stands_out and each.seconds > LONG_STEP_FACTOR * usual:
                yield Pause(engine, each.start, each.start + round((each.seconds - usual) * 1e9))
    for found in incidents:
        known = found.attributes
        if found.name == span.SLOWDOWN:
            # A pause of the API server has no steps.
            slow_steps, lost = known.integer(attr.SLOWDOWN_STEPS), known.number(attr.LOST_SECONDS) or 0
            if slow_steps == 1:
                yield Pause(found.engine, found.start, found.start + round(min(lost, found.seconds) * 1e9))
            elif slow_steps and 0 < lost < found.seconds:
                yield Pause(found.engine, found.start, found.end, 1 - lost / found.seconds)
        elif found.name == span.STALL:
            if known.text(attr.STALL_KIND) != "server":
                yield Pause(found.engine, found.start, found.end)
        elif attr.STEP_NUMBER in known:  # any other compile held up no step
            yield Pause(found.engine, found.start, found.end)


def between(edges: Sequence[int], requests: Iterable[Request], paused: Iterable[Pause]) -> list[float]:
    """The rate from each of these times until the next."""
    by_engine: defaultdict[EngineKey, tuple[list[Request], list[Pause]]] = defaultdict(lambda: ([], []))
    for request in requests:
        if request.output_tokens and request.phases:
            by_engine[request.engine][0].append(request)
    for pause in paused:
        by_engine[pause.engine][1].append(pause)
    engines = [_tokens_until(edges, own, _RunningTime(stops, edges[0])) for own, stops in by_engine.values()]
    totals = [sum(each[at] for each in engines) for at in range(len(edges))]
    width = (edges[-1] - edges[0]) / (len(edges) - 1) / 1e9
    return [round(max(0, after - before) / width, 2) for before, after in pairwise(totals)]


def _tokens_until(edges: Sequence[int], requests: Iterable[Request], clock: _RunningTime) -> list[float]:
    """At each edge the total is a line in running time, whose slope and offset change where a decode starts or ends."""
    times = [clock.at(each) for each in edges]
    slopes, offsets = [0.0] * (len(edges) + 1), [0.0] * (len(edges) + 1)
    for request in requests:
        tokens = request.output_tokens or 0
        phases = [each for each in request.phases if each.name == "decode"] or request.phases[-1:]
        stretches = [(clock.at(each.start), clock.at(each.end)) for each in phases]
        running = sum(end - start for start, end in stretches)
        if tokens == 1 or running <= 0:
            offsets[min(bisect_left(edges, phases[-1].end), len(edges) - 1)] += tokens
            continue
        rate = tokens / running
        for start, end in stretches:
            first, last = bisect_right(times, start), bisect_right(times, end)
            slopes[first] += rate
            offsets[first] -= rate * start
            slopes[last] -= rate
            offsets[last] += rate * end
    lines = zip(times, accumulate(slopes), accumulate(offsets), strict=False)
    return [slope * time + offset for time, slope, offset in lines]
