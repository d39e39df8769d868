"""The loop that every model of a scheduler runs in."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Sized
from math import inf

from otel_llm_inference.tuning.decoding import Decoding, Seq
from otel_llm_inference.tuning.device import Device
from otel_llm_inference.tuning.inputs import Job, Replayed, Scenario
from otel_llm_inference.tuning.results import Results


class Scheduler(ABC):
    """It reads the arrivals, schedules a step, and waits for a result: the step's own, or that of the one before."""

    _seqs: Sequence[Seq]
    _waiting: Sized

    def __init__(self, scenario: Scenario, device: Device) -> None:
        self._limits, self._device = scenario.limits, device
        self._results, self._decoding = Results(scenario.jobs), Decoding(scenario.limits)
        self._reason: str | None = None  # why the next in the queue was last not admitted

    def run(self) -> Replayed:
        waited, waiting = self._results.waited, self._waiting
        arrivals = sorted((seq.job.arrival + seq.job.to_engine, seq.index) for seq in self._seqs)
        arrivals.append((inf, 0))
        now, arrived = arrivals[0][0], 0
        while now < inf:
            while arrivals[arrived][0] <= now:
                time, index = arrivals[arrived]
                self._arrive(index, arrived)
                arrived += 1
                if self._reason:
                    waited[self._reason] += now - time
            before, now = now, self._take_turn(now, arrivals[arrived][0])
            if self._reason:
                waited[self._reason] += len(waiting) * (now - before)
        return self._results.replayed(self._device)

    @abstractmethod
    def _arrive(self, index: int, turn: int) -> None:
        """Queue a job. So many came before it."""

    @abstractmethod
    def _take_turn(self, now: float, next_arrival: float) -> float:
        """Schedule a step, repeat it while it would be scheduled alike, and return when the next is scheduled."""

    def _may_repeat(self, next_arrival: float) -> bool:
        """An asynchronous scheduler makes the next step as this one begins, which is when the last one ends."""
        return not self._limits.is_async or self._device.end < next_arrival

    def _too_long(self, job: Job) -> ValueError:
        tokens, pool = job.prompt_tokens + job.output_tokens, self._limits.blocks * self._limits.block_size
        return ValueError(f"A request of {tokens:,} tokens cannot run in a KV cache of {pool:,} tokens.")
