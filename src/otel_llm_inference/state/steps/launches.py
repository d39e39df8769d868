"""Whether a worker's launch of a step waits for the device to finish the step before, and when that wait ended.

No hook sees every such wait, and CUDA spins while it waits, so CPU time does not show one either. The timestamps do: a
launch that waits is long after a heavy step, and never returns while the step before is still running.
"""

from collections import defaultdict, deque
from statistics import median_low

from otel_llm_inference.state.steps.step import Step

NO_WAIT_NS = 500_000  # to pick up a result that is there already
KEPT_SAMPLES = 7
MAX_VOTES = 4
# A launch that overlaps the step before outweighs several that do not, since a slow host stops the overlap too.
OVERLAP_WEIGHT, MIN_OVERLAPS, MAX_OVERLAPS = 4, 8, 4096


def launch_time(step: Step) -> int:
    return 0 if step.start is None else step.end - step.start


def was_ready(following: Step, picked_up: int) -> bool:
    """Whether a result was there by the time that the following step's launch returned."""
    launch = launch_time(following)  # beside a small model's quick launches, even a short wait is a real one
    return picked_up - following.end < max(min(NO_WAIT_NS, launch // 4), launch // 10)


def is_steady(step: Step, following: Step) -> bool:
    """Whether both only decode, and as many tokens. LoRA waits only when that is not so."""
    return step.tokens == following.tokens and not (step.workload.prefill_tokens or following.workload.prefill_tokens)


class Samples:
    """Recent times by the size of a launch: decoding alone, or each power of two of a prefill step's tokens."""

    def __init__(self) -> None:
        self.medians: dict[int, int] = {}
        self._times: defaultdict[int, deque[int]] = defaultdict(lambda: deque(maxlen=KEPT_SAMPLES))

    @staticmethod
    def size_of(step: Step) -> int:
        # Graphs end at a power of two, which must fall in the class below it.
        return (step.tokens - 1).bit_length() + 1 if step.workload.prefill_tokens else 0

    def add(self, step: Step, nanoseconds: int) -> None:
        times = self._times[size := self.size_of(step)]
        times.append(nanoseconds)
        self.medians[size] = median_low(times)

    def nearest(self, size: int) -> int | None:
        """A prefill's launch says nothing of a decode step's."""
        if size in self.medians or not size:
            return self.medians.get(size)
        known = min(filter(None, self.medians), key=lambda each: abs(each - size), default=None)
        return None if known is None else self.medians[known]


class Launches:
    """What one engine's launches have shown of their waits, and of the time that they take besides."""

    def __init__(self) -> None:
        self._votes = 0  # on whether the launch after a heavy step waits for it
        self._overlaps = 0  # of steady launches with the step before
        self._has_overlapped = False
        self._steady: deque[int] = deque(maxlen=KEPT_SAMPLES)  # the times of steady launches, with any wait
        self._unhindered = Samples()  # launches that cannot have waited
        self._beyond_steady = Samples()  # how much longer than a steady launch others go on after their wait
        self._steady_after_wait = 0

    @property
    def do_wait(self) -> bool:
        return self._votes > 0

    @property
    def are_asynchronous(self) -> bool:
        """Whether a launch returns before the device has finished its step."""
        return self._has_overlapped or self.do_wait

    def waits(self, step: Step, following: Step) -> bool:
        """Whether a launch such as the following step's is known to wait."""
        return self._votes > 0 and (self._overlaps <= MIN_OVERLAPS or not is_steady(step, following))

    def after_wait(self, step: Step) -> int:
        """For how long its launch goes on once the device is free."""
        size = Samples.size_of(step)
        if not self.do_wait and size in self._unhindered.medians:
            return self._unhindered.medians[size]
        if (more := self._beyond_steady.nearest(size)) is not None:
            return max(0, self._steady_after_wait + more)
        return self._unhindered.nearest(size) or self._steady_after_wait

    def found_device_idle(self, step: Step) -> None:
        self._unhindered.add(step, launch_time(step))
        self._estimate_steady()

    def went_on(self, step: Step, nanoseconds: int) -> None:
        """Its launch returned so long after the step before should have ended."""
        self._beyond_steady.add(step, nanoseconds - self._steady_after_wait)
        self._estimate_steady()

    def observe(self, step: Step, picked_up: int, following: Step) -> None:
        """The following step was launched while this one was in flight."""
        launch = launch_time(following)
        has_overlapped = picked_up - following.end > max(NO_WAIT_NS, launch // 4)
        if is_steady(step, following):
            self._steady.append(launch)
            overlaps = self._overlaps + (OVERLAP_WEIGHT if has_overlapped else -1)
            if 0 <= overlaps <= MAX_OVERLAPS:
                self._overlaps = overlaps
            if overlaps > MIN_OVERLAPS:
                self._has_overlapped, self._steady_after_wait = True, 0
            return
        if has_overlapped:
            self._unhindered.add(following, launch)
        if step.workload.prefill_tokens and step.tokens > 2 * following.tokens and not following.compiles:
            vote = -1 if has_overlapped else self._vote(launch_time(step), following)
            self._votes = max(-MAX_VOTES, min(MAX_VOTES, self._votes + vote))

    def _vote(self, heavy_launch: int, following: Step) -> int:
        """On a light step's launch that left no wait for the heavy step before it."""
        launch, usual = launch_time(following), median_low(self._steady) if self._steady else heavy_launch
        if launch > 2 * (max(usual, heavy_launch) if following.workload.prefill_tokens else usual) + NO_WAIT_NS:
            return 1
        # A worker that computes inside its call is slow in the heavy step's own launch, and as usual in the next.
        return -1 if not self._has_overlapped and heavy_launch > 2 * usual and launch > 0.7 * usual else 0

    def _estimate_steady(self) -> None:
        """Where every launch waits, only a prefill on an idle device shows a launch's own time. The rest follows."""
        if self._overlaps <= MIN_OVERLAPS and self._steady:
            seen = self._unhindered.medians.items()
            bounds = (time - (self._beyond_steady.nearest(size) or 0) for size, time in seen)
            self._steady_after_wait = max(0, min(median_low(self._steady), min(bounds, default=0)))
