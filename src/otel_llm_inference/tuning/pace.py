"""The pace of a replay's steps, where the recorded engine paused or ran more slowly than its cost model."""

from collections.abc import Sequence
from math import ceil, inf

from otel_llm_inference.state.steps.workload import Workload
from otel_llm_inference.tuning.inputs import Job, PaceChange


class Pace:
    """Follows changes of pace, by their progress if they have one, and otherwise by their time.

    Times fit only the unchanged run: under a heavier load, the work outlasts the arrivals and would escape the slow
    stretches. So that run notes how much of its work was done at each change, and others meet it at the same work.
    """

    def __init__(self, changes: Sequence[PaceChange], jobs: Sequence[Job]) -> None:
        self.factor = 1.0
        self.met: list[PaceChange] = []  # each with its progress
        self._ahead = [*reversed(changes)]
        # Progress counts output tokens, and a prompt of the mean length as one more.
        self._prompt_weight = len(jobs) / sum(each.prompt_tokens for each in jobs)
        self._done, self._whole = 0.0, sum(each.output_tokens for each in jobs)

    def begin(self, start: float, was_idle: bool) -> float:
        """Take the changes that are due at a step's start, and return the pause that delays it."""
        ahead, paused = self._ahead, 0.0
        while ahead and self._is_due(ahead[-1], start):
            time, factor, pause, progress = ahead.pop()
            if was_idle and progress is None:
                pause = min(pause, max(0, time + pause - start))
            self.factor, paused = factor or self.factor, paused + pause
            self.met.append(PaceChange(time, factor, pause, self._done / self._whole))
        return paused

    def _is_due(self, change: PaceChange, start: float) -> bool:
        return change.time <= start if change.progress is None else change.progress <= self._done / self._whole

    def lasts(self, work: Workload, most: int) -> tuple[int, float]:
        """For how many of these decode steps this pace holds at most, and until what time."""
        if not self._ahead:
            return most, inf
        if (progress := self._ahead[-1].progress) is None:
            return most, self._ahead[-1].time
        return max(1, min(most, ceil((progress * self._whole - self._done) / work.rows - 1e-6))), inf

    def count(self, work: Workload, steps: int) -> None:
        self._done += (work.rows - work.prefill_rows + work.prefill_tokens * self._prompt_weight) * steps
