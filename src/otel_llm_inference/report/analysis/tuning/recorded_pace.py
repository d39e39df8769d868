"""Where a recorded engine did not keep to its cost model: its slowdowns, and the drift of a shared host."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from otel_llm_inference.report.model.replayable import Replayable
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.state.steps.workload import Workload
from otel_llm_inference.tuning.device import Device
from otel_llm_inference.tuning.inputs import PaceChange, Slowdown

_MIN_SECONDS = 0.4  # over which a pace is measured, since single steps are noisy
_MAX_MISFIT = 0.15  # of the cost model, at the moment when it fits a batch size best
_MIN_MEASURED_SHARE = 1 / 3  # of the engine's busy time, or the drift is not known


class _Stretch(NamedTuple):
    """Decode steps that were timed together, and the seconds that the cost model gives them."""

    start: float
    end: float
    size: int  # the batch's octave
    took: float  # less than from start to end, if it was joined from several
    expected: float

    @property
    def pace(self) -> float:
        return self.took / self.expected


class RecordedPace:
    """The changes of pace in the part of a recording that is replayed. Times are in seconds from its `origin`."""

    def __init__(self, source: Replayable, origin: int, seconds: float) -> None:
        self._source, self._origin, self._seconds = source, origin, seconds
        shift = (origin - source.requests[0].start) / 1e9
        moved = (each._replace(start=each.start - shift, end=each.end - shift) for each in source.slowdowns)
        self._slowdowns = sorted(each for each in moved if each.end > 0 and each.start < seconds)
        self._pauses = [each for each in self._slowdowns if each.is_pause]

    @property
    def lost(self) -> float:
        return sum(each.lost for each in self._slowdowns)

    def of_slowdowns(self, skew: float) -> list[PaceChange]:
        """Their losses were counted from the cost model's times before those were raised by `skew`."""
        changes: list[PaceChange] = []
        for start, end, lost, is_pause in self._slowdowns:
            if not is_pause:
                changes += PaceChange(start, (end - start) / (end - start - lost) / skew), PaceChange(end, 1)
        return self._with_pauses(changes)

    def of_drift(self, busy: float) -> list[PaceChange]:
        """The pace that decode steps were measured to have, slowdowns and all. Empty if too few were measured."""
        stretches = _without_misfits(self._measured)
        if sum(each.expected for each in stretches) < _MIN_MEASURED_SHARE * busy:
            return []
        halfway = [0, *((each.end + following.start) / 2 for each, following in pairwise(stretches))]
        return self._with_pauses([PaceChange(at, each.pace) for at, each in zip(halfway, stretches, strict=False)])

    @property
    def mean_decode_pace(self) -> float | None:
        """The time of decode steps outside slowdowns, as a multiple of what the cost model gives them."""
        took = sum(each.took for each in self._clear)
        return took / sum(each.expected for each in self._clear) if took >= _MIN_SECONDS else None

    def skew(self, busy: float) -> float:
        """The mean step over the cost model's, which leaves out the slowest. It is 1 if too few were measured."""
        pace, measured = self.mean_decode_pace, sum(each.expected for each in self._clear)
        return pace if pace and 1 < pace <= 1 + _MAX_MISFIT and measured >= _MIN_MEASURED_SHARE * busy else 1

    @cached_property
    def _clear(self) -> list[_Stretch]:
        """Those outside slowdowns."""
        ends = [*accumulate((each.end for each in self._slowdowns), max)]
        return [
            each
            for each in self._measured
            if (at := bisect_right(ends, each.start)) == len(ends) or self._slowdowns[at].start >= each.end
        ]

    @cached_property
    def _measured(self) -> list[_Stretch]:
        """Short stretches are joined with the next, if that comes soon and has about as large a batch."""
        found: list[_Stretch] = []
        for each in self._stretches():
            last = found[-1] if found else None
            if last and last.size == each.size and max(last.took, each.start - last.end) < _MIN_SECONDS:
                found[-1] = last._replace(
                    end=each.end, took=last.took + each.took, expected=last.expected + each.expected
                )
            else:
                found.append(each)
        return found

    def _with_pauses(self, changes: list[PaceChange]) -> list[PaceChange]:
        pauses = (PaceChange(each.start, pause=each.lost) for each in self._pauses)
        return sorted([*changes, *pauses], key=lambda each: each.time)

    def _stretches(self) -> Iterator[_Stretch]:
        """Between two traced decode steps, if no request began or ended a phase, every step had the same batch."""
        scenario, origin = self._source.scenario, self._origin
        last = origin + self._seconds * 1e9
        steps = [each for each in self._source.steps if origin <= each.start <= last and each.number]
        requests = [each for each in self._source.requests if each.end > origin and each.start < last]
        times, bases, rates = _contexts(requests, origin, self._pauses)
        for step, following in pairwise(steps):
            start, end = (step.start - origin) / 1e9, (following.start - origin) / 1e9
            rows, count = step.tokens, (following.number or 0) - (step.number or 0)
            is_alike = step.kind == following.kind == "decode" and rows == following.tokens == step.batch_size
            if is_alike and count > 0 and rows and (at := bisect_right(times, start)) == bisect_right(times, end) > 0:
                context = round(bases[at - 1] + rates[at - 1] * (start + end) / 2)
                device = Device(scenario.cost, scenario.limits.graphs, scenario.limits.prefill_graphs)
                device.run(0, Workload(0, rows, context, 0, rows), count)
                if device.busy and end > start:
                    yield _Stretch(start, end, rows.bit_length(), end - start, device.busy)


def _contexts(requests: Sequence[Request], origin: int, pauses: Sequence[Slowdown]) -> list[list[float]]:
    """The times at which anything changed, and from each on, the decoding requests' context as a base and a rate."""
    changes = [(time + 1e-6, 0.0, 0.0) for each in pauses for time in (each.start, (each.start + each.end) / 2)]
    for request in requests:
        phases = [(it.name, (it.start - origin) / 1e9, (it.end - origin) / 1e9) for it in request.phases]
        rate = (request.output_tokens or 0) / (sum(end - start for name, start, end in phases if name == "decode") or 1)
        tokens: float = request.input_tokens or 0
        for name, start, end in phases:
            if name == "decode":
                changes += (start, tokens - rate * start, rate), (end, rate * start - tokens, -rate)
                tokens += rate * (end - start)
            elif name == "prefill":
                changes += (start, 0, 0), (end, 0, 0)
    changes.sort()
    return [[each[0] for each in changes], *([*accumulate(each[at] for each in changes)] for at in (1, 2))]


def _without_misfits(stretches: list[_Stretch]) -> list[_Stretch]:
    """If batches of some size never took what the cost model says, the model is wrong, and the backtest must see it."""
    paces: defaultdict[int, list[float]] = defaultdict(list)
    for each in stretches:
        paces[each.size].append(each.pace)
    fitting = {size for size, it in paces.items() if min(it) <= 1 + _MAX_MISFIT and max(it) >= 1 - _MAX_MISFIT}
    return [each for each in stretches if each.size in fitting]
