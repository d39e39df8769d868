"""What a replay notes down as it goes."""

from collections.abc import Sequence

from otel_llm_inference.state.attribution.admission import BATCH_SLOTS, KV_BLOCKS, TOKEN_BUDGET
from otel_llm_inference.tuning.decoding import Seq
from otel_llm_inference.tuning.device import Device
from otel_llm_inference.tuning.inputs import Job, Replayed


class Results:
    """The times of jobs' outputs, and the scheduler's counts."""

    def __init__(self, jobs: Sequence[Job], device: Device) -> None:
        self.preemptions = self.cached_tokens = self.most_running = self.most_blocks = 0
        self.waited = dict.fromkeys((BATCH_SLOTS, TOKEN_BUDGET, KV_BLOCKS), 0.0)
        self._device = device
        self._first_token, self._end = [0.0] * len(jobs), [0.0] * len(jobs)
        self._gaps: list[tuple[float, int]] = []
        self._receiving = 0  # measured jobs that get an output from each decode step

    def decoded(self, since: float, steps: int) -> None:
        """The device's last steps each gave the decoding jobs an output. They had the one before at `since`."""
        if self._receiving:
            self._gaps.append(((self._device.end - since) / steps, self._receiving * steps))

    def prefilled(self, seq: Seq) -> None:
        job, now = seq.job, self._device.end
        self._receiving += job.is_measured
        if not seq.outputs:
            self._first_token[seq.index] = now + job.to_first_token
        elif job.is_measured:
            self._gaps.append((now - seq.last_output, 1))

    def interrupted(self, seq: Seq, last_output: float) -> None:
        self._receiving -= seq.job.is_measured
        seq.last_output = last_output

    def ended(self, seq: Seq) -> None:
        self._receiving -= seq.job.is_measured
        self._end[seq.index] = max(self._device.end + seq.job.to_end, self._first_token[seq.index])

    def replayed(self) -> Replayed:
        device = self._device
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
        )
