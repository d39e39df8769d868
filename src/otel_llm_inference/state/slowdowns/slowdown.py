"""One slowdown, and what makes a run of slow steps into one."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from otel_llm_inference.state.steps.step import Step

RUN_STEPS, RUN_LOSS_NS = 6, 40_000_000
BURST_STEPS, BURST_LOSS_NS = 3, 250_000_000
LASTING_STEPS, LASTING_NS = 20, 3_000_000_000
NEW_NORMAL_NS, NEW_NORMAL_STEPS = 30_000_000_000, 30
LONGEST_REST_NS = 10_000_000_000
STUTTER_FORGOTTEN_NS = 30_000_000_000
APART_NS, APART_FACTOR = 500_000_000, 8
MAX_REQUESTS = MAX_CALLS = 4096


@dataclass(eq=False)
class Slowdown:
    """A stretch in which an engine's steps, or a server's event loop, lost time. Times are in nanoseconds."""

    first_step: int
    start: int
    end: int
    # These count its slow steps alone, and not the ordinary ones between them.
    steps: int = 0
    lost: int = 0
    expected: int = 0
    compiling: int = 0
    longest: int = 0  # the most that one step lost
    slow_time: int = 0
    known_steps: int = 0  # whose work had been seen before
    sharp_steps: int = 0  # that were slow enough for a short run of them to count
    sharp_loss: int = 0
    rested: int = 0  # the engine had no work for so much of it
    steps_since_rest: int = 0
    frozen: int = 0  # the whole launch stood still for so much of it
    has_pause: bool = False
    is_real: bool = False  # it has lost more than noise does. That is final, since requests are charged from then on
    is_new_normal: bool = False  # it has lasted so long that its pace is now the expected one
    requests: dict[str, None] = field(default_factory=dict)  # that it held up
    frames: Sequence[tuple[str, int, str]] = ()  # where a server's event loop was blocked, the innermost last
    rank_times: Counter[int] = field(default_factory=Counter)  # each rank's time in its calls
    rank_waits: Counter[int | None] = field(default_factory=Counter)  # for each data-parallel rank, if that is known
    calls: list[tuple[int, int]] = field(default_factory=list)  # when the workers were in its first steps
    # How much more than usual the loop spent outside the workers' calls, and in them.
    more_outside: int = 0
    more_launching: int = 0
    device_wait: int = 0  # all the time for which the loop waited for results
    shows_device_wait: bool = False  # in ordinary steps, the workers return before their device has finished

    @property
    def has_lasted(self) -> bool:
        """Whether it has gone on for so long that its pace is to be expected."""
        time = self.end - self.start if self.is_real else self._busy_time
        return time > NEW_NORMAL_NS and self.steps >= NEW_NORMAL_STEPS and self.lost > self.compiling * 2

    @property
    def _is_sharp(self) -> bool:
        min_loss = RUN_LOSS_NS if self.sharp_steps >= RUN_STEPS else BURST_LOSS_NS
        return self.has_pause or (self.sharp_steps >= BURST_STEPS and self.sharp_loss >= min_loss)

    @property
    def _is_lasting(self) -> bool:
        return self.known_steps >= LASTING_STEPS and self.slow_time >= max(LASTING_NS, self._busy_time / 2)

    @property
    def _busy_time(self) -> int:
        return self.end - self.start - self.rested

    def outlasts_rest(self, time: int) -> bool:
        """Whether it may go on with the next request. A lightly loaded engine is never busy for 3 s on end.

        The first steps after a rest overlap nothing and run on cold caches, so they alone do not keep it going.
        """
        is_fresh = self.steps_since_rest >= BURST_STEPS and time - self.end <= LONGEST_REST_NS
        is_mostly_mild = self._is_lasting and self.sharp_steps < self.steps / 2
        return is_fresh and (is_mostly_mild or not self._is_sharp)

    def resume(self) -> None:
        """The engine has work again. Sharp steps make a run only if no rest comes between them."""
        self.steps_since_rest = 0
        if not self._is_sharp:
            self.sharp_steps = self.sharp_loss = 0

    def grade(self, sharp_loss: int, is_known: bool, took: int) -> None:
        """Count its last step towards being real."""
        self.sharp_steps, self.sharp_loss = self.sharp_steps + bool(sharp_loss), self.sharp_loss + sharp_loss
        self.known_steps, self.slow_time = self.known_steps + is_known, self.slow_time + took
        self.is_real = self.is_real or self._is_sharp or self._is_lasting

    def is_apart_from(self, excess: int) -> bool:
        """A step that loses far more, or far less, than this one's steps do has a cause of its own."""
        less, more = sorted((excess, self.lost // self.steps))
        return more >= max(APART_NS, APART_FACTOR * less)

    def add_step(self, step: Step, end: int, excess: int, compiling: int, is_pause: bool) -> None:
        self.end, self.steps, self.lost = end, self.steps + 1, self.lost + excess
        self.longest, self.steps_since_rest = max(self.longest, excess), self.steps_since_rest + 1
        self.expected += step.usual
        self.compiling += compiling
        self.has_pause |= is_pause
        for rank, waited in step.rank_waits:
            self.rank_waits[rank] += min(waited, excess)
        self.add_call(step)
        if len(self.requests) < MAX_REQUESTS:
            self.requests.update(dict.fromkeys(step.requests))

    def add_call(self, step: Step) -> None:
        self.rank_times.update(step.returned)
        if step.start is not None and len(self.calls) < MAX_CALLS:
            self.calls.append((step.start, step.end))

    def is_in_call(self, time: int) -> bool:
        at = bisect_right(self.calls, time, key=itemgetter(0))
        return at > 0 and time <= self.calls[at - 1][1]


class Stutter:
    """Short pauses that keep coming between ordinary steps, as under a CPU quota, and have become expected.

    No median of steps shows them.
    """

    def __init__(self, excess: int = 0, time: int = 0) -> None:
        self._excess, self._last = excess, time

    def explains(self, excess: int, time: int) -> bool:
        if time - self._last > STUTTER_FORGOTTEN_NS or not self._excess / 2 <= excess <= self._excess * 1.5:
            return False
        self._last = time
        return True
