"""The latency and throughput of a set of requests, as they were recorded or as a replay gives them."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from otel_llm_inference.report.model.distribution import percentile
from otel_llm_inference.report.model.figures.latency import KINDS, Kind
from otel_llm_inference.report.model.figures.traffic import Throughput
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.schema import outcomes
from otel_llm_inference.tuning.inputs import Job, Replayed

TTFT, TPOT, ITL, DURATION = KINDS["ttft"], KINDS["tpot"], KINDS["itl"], KINDS["duration"]


class Served(NamedTuple):
    """One request that was served. Times are in seconds."""

    arrival: float
    ttft: float
    duration: float
    prompt_tokens: int
    output_tokens: int


class Outcome:
    """The figures of one run. Only a replay has ITL, waits and preemptions."""

    def __init__(self, served: Sequence[Served], replays: Sequence[Replayed] = ()) -> None:
        self._served, self.replays = served, replays
        paces = (outcomes.time_per_output_token(each.duration, each.ttft, each.output_tokens) for each in served)
        self._values = {
            TTFT: sorted(each.ttft for each in served),
            TPOT: sorted(each for each in paces if each is not None),
            DURATION: sorted(each.duration for each in served),
        }

    @classmethod
    def recorded(cls, requests: Sequence[Request]) -> "Outcome":
        return cls(
            [
                Served(
                    (each.start - requests[0].start) / 1e9,
                    each.time_to_first_token or 0,
                    each.seconds,
                    each.input_tokens or 0,
                    each.output_tokens or 0,
                )
                for each in requests
            ]
        )

    @classmethod
    def replayed(cls, runs: Sequence[tuple[Sequence[Job], Replayed]]) -> "Outcome":
        served = [
            Served(job.arrival, first - job.arrival, end - job.arrival, job.prompt_tokens, job.output_tokens)
            for jobs, found in runs
            for job, first, end in zip(jobs, found.first_token, found.end, strict=True)
            if job.is_measured
        ]
        return cls(served, [found for _, found in runs])

    def keep_slowed(self, usual: "Outcome", slowed_before: "Outcome", usual_before: "Outcome") -> None:
        """Raise each rank's TPOT to the multiple of the usual one that it had before the change.

        A replay meets a slowdown in the same share of its work, which a larger batch spreads over more requests and
        gets through sooner. A real slowdown is no shorter for that.
        """
        ranks = zip(*(each._values[TPOT] for each in (self, usual, slowed_before, usual_before)), strict=True)
        self._values[TPOT] = sorted(max(own, plain * slowed / (was or 1)) for own, plain, slowed, was in ranks)

    @cached_property
    def _gaps(self) -> tuple[list[tuple[float, int]], list[int]]:
        gaps = sorted(gap for each in self.replays for gap in each.gaps)
        return gaps, [*accumulate(count for _, count in gaps)]

    def count(self, kind: Kind) -> int:
        return len(self._values[kind]) if kind in self._values else max(self._gaps[1][-1:], default=0)

    def percentile(self, kind: Kind, percent: float) -> float:
        """0 if no request has that latency, as when each has one token."""
        if not (count := self.count(kind)):
            return 0
        if kind in self._values:
            return percentile(self._values[kind], percent)
        gaps, totals = self._gaps
        return gaps[bisect_right(totals, (count - 1) * percent / 100)][0]

    def mean(self, kind: Kind) -> float:
        values: Iterable[float] = self._values.get(kind) or (gap * count for gap, count in self._gaps[0])
        return sum(values) / self.count(kind)

    @cached_property
    def throughput(self) -> Throughput:
        served = self._served
        seconds = max(1e-9, max(each.arrival + each.duration for each in served) - min(each.arrival for each in served))
        tokens = sum(each.output_tokens for each in served), sum(each.prompt_tokens for each in served)
        return Throughput(seconds, *(each / seconds for each in (len(served), *tokens)))

    @property
    def preemptions(self) -> int:
        return sum(each.preemptions for each in self.replays)

    @property
    def cached_tokens(self) -> int:
        return sum(each.cached_tokens for each in self.replays)

    @cached_property
    def waited(self) -> Counter[str]:
        """Seconds in the queue, by the limit that was reached."""
        return sum((Counter(each.waited) for each in self.replays), Counter())
