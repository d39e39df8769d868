"""What a replay notes down as it goes."""

from collections.abc import Sequence
from math import inf

from otel_llm_inference.state.attribution.admission import BATCH_SLOTS, KV_BLOCKS, TOKEN_BUDGET
from otel_llm_inference.tuning.decoding import Seq
from otel_llm_inference.tuning.device import Device
from otel_llm_inference.tuning.inputs import Job, Replayed


class Results:
    """The times of jobs' outputs, and the scheduler's counts."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.preemptions = self.cached_tokens = self.most_running = self.most_blocks = 0
        self.waited = dict.fromkeys((BATCH_SLOTS, TOKEN_BUDGET, KV_BLOCKS), 0.0)
        self._first_token, self._end = [0.0] * len(jobs), [0.0] * len(jobs)
        self._gaps: list[tuple[float, int]] = []
        self._receiving: dict[float, int] = {}  # the measured jobs that decode, by the time of their last output
        self._decoded = -inf

    def held(self, running: int, blocks: int) -> None:
        if running > self.most_running:
            self.most_running = running
        if blocks > self.most_blocks:
            self.most_blocks = blocks

    def decoded(self, now: float, steps: int = 1) -> None:
        """So many steps have each given the decoding jobs an output."""
        jobs = 0
        for since, count in self._receiving.items():
            if count:
                self._gaps.append(((now - since) / steps, count * steps))
                jobs += count
        self._receiving, self._decoded = {now: jobs}, now

    def prefilled(self, seq: Seq, now: float) -> None:
        job = seq.job
        self._receiving[now] = self._receiving.get(now, 0) + job.is_measured
        if not seq.outputs:
            self._first_token[seq.index] = now + job.to_first_token
        elif job.is_measured:
            self._gaps.append((now - seq.last_output, 1))
        seq.last_output = now

    def interrupted(self, seq: Seq) -> None:
        """For one that has been `prefilled`."""
        seq.last_output = max(seq.last_output, self._decoded)
        self._receiving[seq.last_output] -= seq.job.is_measured

    def ended(self, seq: Seq) -> None:
        self.interrupted(seq)
        self._end[seq.index] = max(seq.last_output + seq.job.to_end, self._first_token[seq.index])

    def replayed(self, device: Device) -> Replayed:
        return Replayed(
            self._first_token,
            self._end,
            self._gaps,
            device.steps,
            device.busy,
            self.preemptions,
            self.cached_tokens,
            self.waited,
            dict(device.reach),
            self.most_running,
            self.most_blocks,
            device.doubt,
            device.pace.met if device.pace else (),
        )
