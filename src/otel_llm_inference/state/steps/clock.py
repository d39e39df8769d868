"""How long each step took for its requests: from when it could start until its result arrived."""

from collections import deque

from otel_llm_inference.state.steps.step import Step

NO_WAIT_NS = 500_000  # to pick up a result that is there already
LEFT_UNREAD_NS = 100_000_000


class StepClock:
    """When an engine's pipeline was free and when it rested, from which each step's start and end follow."""

    def __init__(self) -> None:
        self._ends: deque[int] = deque([0], maxlen=1)  # of the last steps, one for each stage of the pipeline
        self._rest: tuple[int, int | None] = (0, 0)  # the last stretch with no work

    def set_stages(self, stages: int) -> None:
        self._ends = deque([0] * stages, maxlen=stages)

    @property
    def is_pipelined(self) -> bool:
        return len(self._ends) > 1

    def work_changed(self, has_work: bool, time: int) -> None:
        self._rest = (self._rest[0], time) if has_work else (time, None)

    @property
    def rest_began(self) -> int:
        return self._rest[0]

    def has_rested_in(self, step: Step) -> bool:
        return step.time <= self._rest[0]

    def times(self, step: Step, end: int) -> tuple[int, int]:
        """For steps in order. One can start once it is scheduled and a stage is free."""
        free = self._ends[0] if self._ends[0] < end else end
        start = step.time if step.time > free else free
        self._ends.append(end := end if end > start else start)
        return start, end

    def arrival(self, step: Step, picked_up: int, following: Step | None) -> int:
        """The engine can pick a result up well after it has arrived."""
        rest_began, rest_ended = self._rest
        if self.has_rested_in(step) and (rest_ended or picked_up) - rest_began > LEFT_UNREAD_NS:
            return max(step.end, rest_began)  # it lay through a pause, or until the next request
        if following is not None and following.start is not None and step.end <= following.start:
            waited, launch = picked_up - following.end, following.end - following.start
            if 0 <= waited < max(NO_WAIT_NS, launch // 10):
                # It lay there while the host launched the next step, whose time that is.
                was_queued_on_device = step.end < self._ends[0]
                return following.start if was_queued_on_device else step.end
        return picked_up
