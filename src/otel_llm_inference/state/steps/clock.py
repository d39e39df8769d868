"""How long each step took for its requests: from when it could start until its result arrived."""

from collections import deque
from statistics import median_low

from otel_llm_inference.state.steps.launches import NO_WAIT_NS, Launches, Samples, is_steady, was_ready
from otel_llm_inference.state.steps.step import Step

KEPT_DECODE_TIMES = 5
KEPT_WAITS = 256
LAUNCH_LEEWAY_NS = 50_000_000  # more than a large model's launch without a graph
PREFILL_LEEWAY, DECODE_LEEWAY = 1.5, 1.2
LEFT_UNREAD_NS = 100_000_000


class StepClock:
    """When an engine's pipeline was free and when it rested, from which each step's start and end follow."""

    def __init__(self) -> None:
        self._ends: deque[int] = deque([0], maxlen=1)  # of the last steps, one for each stage of the pipeline
        self._rest: tuple[int, int | None] = (0, 0)  # the last stretch with no work
        self.launches = Launches()
        self.wait_ended = 0  # when the last result arrived, if the following step's launch was waiting for it
        self._decode_times: deque[int] = deque(maxlen=KEPT_DECODE_TIMES)
        self._token_times = Samples()  # of prefill steps whose end was seen, for each token
        self.waits: deque[tuple[int, int]] = deque(maxlen=KEPT_WAITS)  # the latest inside launches
        self._last_picked_up = 0
        self._unobserved: Step | None = None  # the last step, if the launch that follows it has not been seen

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
        """For steps in order. The engine can pick a result up well after it has arrived."""
        self._observe(step, picked_up, following)
        self.wait_ended = 0
        rest_began, rest_ended = self._rest
        if self.has_rested_in(step) and (rest_ended or picked_up) - rest_began > LEFT_UNREAD_NS:
            return max(step.end, rest_began)  # it lay through a pause, or until the next request
        start, arrival = max(step.time, self._ends[0]), picked_up
        is_behind_launch = following and following.start is not None and step.end <= following.start
        if following and is_behind_launch and following.end <= picked_up and was_ready(following, picked_up):
            if (estimate := self._during_launch(step, start, following)) is None:
                return self._left_lying(step, start, following)
            arrival = self.wait_ended = estimate
            if following.workload.prefill_tokens or not self.launches.waits(step, following):
                return arrival
        if step.workload.prefill_tokens:
            self._token_times.add(step, (arrival - start) // step.tokens)
        else:
            self._decode_times.append(arrival - start)
        return arrival

    def _observe(self, step: Step, picked_up: int, following: Step | None) -> None:
        if self.is_pipelined or step.start is None:
            return
        before, self._unobserved = self._unobserved, None
        if step.start >= self._last_picked_up:
            self.launches.found_device_idle(step)
        elif before is not None:
            self.launches.observe(before, self._last_picked_up, step)
        if self.launches.do_wait and step.start < self._ends[0] - NO_WAIT_NS < step.end:
            self.waits.append((step.start, self._ends[0]))
        self._last_picked_up = picked_up
        if following is not None and following.start is not None:
            self.launches.observe(step, picked_up, following)
        else:  # a worker in another process may still be in that launch
            self._unobserved = step

    def _during_launch(self, step: Step, start: int, following: Step) -> int | None:
        """When the result arrived, if the following step's launch waited for it."""
        launches, earliest = self.launches, following.start or 0
        if following.compiles or self.is_pipelined:
            return None
        implied = max(earliest, following.end - launches.after_wait(following))
        due, waits = start + median_low(self._decode_times or [0]), launches.waits(step, following)
        is_time_known = self._decode_times and not (step.workload.prefill_tokens or is_steady(step, following))
        if is_time_known and (waits or following.workload.prefill_tokens):
            launches.went_on(following, following.end - due)
        if not waits:
            # Some launches wait only now and then. A time that the step's work explains is no fault of the host's.
            is_long = implied - earliest > NO_WAIT_NS and not is_steady(step, following)
            return implied if launches.are_asynchronous and is_long and implied - start <= self._longest(step) else None
        # A decode step's time is known better than that of a prefill's launch, unless it is far from the usual one.
        if is_time_known and following.workload.prefill_tokens and implied - due < LAUNCH_LEEWAY_NS:
            return max(earliest, min(due, following.end))
        return implied

    def _longest(self, step: Step) -> float:
        """A rough bound on its time. The cost model learns from this clock, so it would only confirm itself."""
        decode = median_low(self._decode_times) if self._decode_times else 0
        if not step.workload.prefill_tokens:
            return DECODE_LEEWAY * decode
        return PREFILL_LEEWAY * max(decode, step.tokens * (self._token_times.nearest(Samples.size_of(step)) or 0))

    def _left_lying(self, step: Step, start: int, following: Step) -> int:
        """The result lay there while the host launched the following step, whose time that is."""
        was_queued_on_device = step.end < self._ends[0]
        earliest = (following.start or 0) if was_queued_on_device else step.end
        if self.launches.are_asynchronous and self._decode_times and not step.workload.prefill_tokens:
            return max(earliest, min(start + median_low(self._decode_times), following.end))
        return earliest
