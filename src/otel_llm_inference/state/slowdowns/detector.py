"""Finds runs of steps that took longer than their workload explains, and long pauses."""

from collections import deque
from collections.abc import Collection, Sequence

from msgspec import Struct

from otel_llm_inference.state.cost.model import CostModel, Expected
from otel_llm_inference.state.slowdowns.diagnosis import Diagnosis
from otel_llm_inference.state.slowdowns.slowdown import BURST_STEPS, Slowdown, Stutter
from otel_llm_inference.state.steps.loop_time import LoopTime
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.tracker import Steps
from otel_llm_inference.state.steps.workload import Workload

SLOW_FACTOR, MIN_EXCESS_NS = 1.5, 1_000_000
MILD_FACTOR, MILD_NOISES = 1.2, 5
PAUSE_NS = 200_000_000
HICCUP_NS, HICCUP_FACTOR = 100_000_000, 3
STEPS_TO_RECOVER = 4
OVERDUE_NS = 60_000_000


class Verdict(Struct, gc=False):
    """What the detector made of one step, with the gap before it."""

    since: int
    end: int
    compiling: int
    lost: int
    is_confirmed: bool  # it is in a slowdown
    is_suspected: bool  # it may yet turn out to be


class _Timing(Struct, gc=False):
    """One step's time, from the end of the step before, against what was expected of it."""

    since: int
    end: int
    gap: int  # before the step could start
    compiling: int
    workload: Workload  # of the rank that set its pace
    expected: Expected | None  # unless no earlier step says what this one should take
    usual: int
    upper: int  # what it may usually take, where its work is far from any that was seen
    longest: int  # that would still be no surprise
    took: int
    excess: int
    is_exact: bool  # otherwise its result lay unread for so long that `took` is only a lower bound

    def is_pause(self) -> bool:
        """Whether it is a slowdown by itself."""
        if self.excess >= PAUSE_NS and max(self.gap, self.compiling) >= PAUSE_NS:
            return True
        if self.took - self.upper >= PAUSE_NS and self.took > self.longest:
            return True
        return self.expected is not None and self.excess >= HICCUP_NS and self.took > HICCUP_FACTOR * self.upper

    def is_sluggish(self) -> bool:
        """Whether a short run of such steps is a slowdown."""
        return self.expected is not None and self.excess > MIN_EXCESS_NS and self.took > SLOW_FACTOR * self.upper

    @property
    def is_known(self) -> bool:
        return self.expected is not None and self.expected.is_known


class _Mark(Struct, gc=False):
    """The loop's running totals after a step."""

    steps: int
    host: int  # all but waiting for the device, and idling
    launching: int
    device_wait: int
    expected: int


class Detector:
    """The slowdown detector of one engine. It learns from ordinary steps, and hands each slowdown to the diagnosis."""

    def __init__(self, steps: Steps, loop: LoopTime, all_steps: Collection[Steps], diagnosis: Diagnosis) -> None:
        self._steps, self._scheduler, self._loop = steps, steps.scheduler, loop
        self._all_steps, self._diagnosis = all_steps, diagnosis
        self.cost = CostModel()
        self._stutter = Stutter()
        self._last_end = self._unread = self._judged_until = 0
        self.open: Slowdown | None = None
        self._unlearnt: list[_Timing] = []  # the open slowdown's steps
        self._normal_in_a_row = self._recovers_at = 0
        # A launch is counted a step before its result, so a slowdown is measured from the oldest of these.
        self._marks = deque([_Mark(0, 0, 0, 0, 0)] * 3, maxlen=3)
        self._mark_before_open = self._marks[0]
        self._is_resting = False  # while a slowdown stays open
        self._rested_in_open = 0
        self._usual_host = self._usual_launching = self._usual_step = 0.0

    def interrupt(self) -> None:
        """The time until the next step is not the loop's fault: it rests, has nothing that can run, or is not seen."""
        self._last_end = 0

    def work_lay_unread(self, nanoseconds: int) -> None:
        """An idle engine reads a request at once, so a long wait for that belongs to the next step."""
        self._unread = nanoseconds if nanoseconds >= PAUSE_NS else 0

    def judge(self, step: Step, start: int, end: int, picked_up: int) -> Verdict:
        timing = self._time(step, start, end, picked_up)
        if self.open is not None:
            self._count_rest(self.open, timing)
        self._is_resting, self._judged_until = False, end
        step.usual, last, loop = timing.usual, self._marks[-1], self._loop
        self._marks.append(
            _Mark(last.steps + 1, loop.host, loop.launching, loop.device_wait, last.expected + step.usual)
        )
        is_sharp = timing.excess > MIN_EXCESS_NS and (timing.is_pause() or timing.is_sluggish())
        is_slow = (is_sharp or self._is_mildly_slow(timing)) and not self._is_excused(timing)
        found = self.open
        if is_slow:
            found = self._add_slow(step, timing, is_sharp)
        elif found is not None:
            self._add_normal(found, step, timing)
        elif timing.is_exact:
            self._learn(timing)
        is_suspected = self.open is not None and not self.open.is_real
        is_confirmed = found is not None and found.is_real and (is_slow or found is self.open)
        return Verdict(timing.since, end, timing.compiling, timing.excess * is_slow, is_confirmed, is_suspected)

    def without_prefills(self, workload: Workload) -> int | None:
        """What a step of its decoding requests alone takes."""
        expected = self.cost.expect(workload.without_prefills())
        return expected.usual if expected else None

    def expect_of_ranks(self, workloads: Sequence[Workload]) -> tuple[int, int] | None:
        """The usual time of a pass in which ranks run these side by side, and the longest that is no surprise."""
        _, expected = self._slowest(workloads)
        return (expected.usual, expected.longest) if expected else None

    def _slowest(self, workloads: Sequence[Workload]) -> tuple[int, Expected | None]:
        """Which of these sets the pace of a pass, and what that should take."""
        if len(workloads) == 1:
            return 0, self.cost.expect(workloads[0])
        expected = [self.cost.expect(each) for each in workloads]
        if unknown := [at for at, each in enumerate(expected) if each is None]:
            return max(unknown, key=lambda at: workloads[at].padded_tokens), None
        known = [*filter(None, expected)]
        pacer, upper = max(range(len(known)), key=lambda at: known[at].usual), max(each.upper for each in known)
        slowest = Expected(known[pacer].usual, upper, known[pacer].is_known)
        slowest.is_known &= slowest.is_close
        return pacer, slowest

    def is_under_way(self, time: int) -> bool:
        """Whether the engine seems to be in a slowdown at this moment."""
        if self.open is not None and not self._normal_in_a_row and self.open.steps > 1:
            return self._steps.has_work()
        step = next(iter(self._steps.in_flight.values()), None)
        since = self._last_end or (step.time if step else 0)
        if not since or not self._scheduler.has_queued_work or time - since < OVERDUE_NS:
            return False
        expected = self.expect_of_ranks([step.workload, *step.peers]) if step else (0, 0)
        return expected is not None and time - since > expected[1] + OVERDUE_NS

    def tick(self, time: int) -> None:
        if self.open is not None and not self._steps.has_work():
            self._is_resting = self._normal_in_a_row <= 1 and self.open.outlasts_rest(time)
            if not self._is_resting:
                self.close()

    def _count_rest(self, found: Slowdown, timing: _Timing) -> None:
        """Of the time since the step before."""
        if self._is_resting and timing.is_pause():  # it has a cause of its own
            self.close()
        elif self._is_resting:
            found.resume()
        self._rested_in_open += max(0, timing.since - self._judged_until)

    def close(self, mark: _Mark | None = None) -> None:
        found, self.open = self.open, None
        if found is None:
            return
        # What keeps coming back for one workload is that workload's pace. The median outvotes the rest.
        for timing in self._unlearnt if found.steps < BURST_STEPS or not found.is_real else ():
            self.cost.learn(timing.workload, timing.took, timing.expected)
        self._unlearnt = []
        if found.is_real:
            self._locate_loss(found, self._mark_before_open, mark or self._marks[-1])
            self._diagnosis.engine_slowed(self._scheduler, found)

    def _time(self, step: Step, start: int, end: int, picked_up: int) -> _Timing:
        since = min(start, self._last_end) if self._last_end else start - self._unread
        since = max(since, step.device_free)
        self._unread, self._last_end = 0, end if self._scheduler.has_queued_work else 0
        took = end - since
        compiling = sum(stop - begin for begin, stop in step.compile_wait.until(end)) if step.compile_wait else 0
        workloads = [step.workload, *step.peers]
        pacer, expected = self._slowest(workloads)
        step.pacer = pacer - 1 if pacer else None
        if expected is None:
            usual = upper = longest = max(0, end - start - compiling)
        else:
            usual, upper, longest = expected.usual, expected.upper, expected.longest
        # Where the model extrapolates, a process that was seen not to run tells more.
        if took >= PAUSE_NS and not (expected and expected.is_known):
            halted = self._diagnosis.time_halted(self._scheduler, since, end)
            if halted >= max(PAUSE_NS, took / 2) and took - halted < upper:
                usual = upper = longest = max(0, took - halted)
        # Beyond what it has seen the model may be too low, and only time that no doubt covers is surely lost.
        if expected is not None and not expected.is_close and took > longest:
            usual = upper
        work, is_exact = workloads[pacer], picked_up - end <= 2 * took
        if step.may_take:  # its work is a guess, so it teaches nothing
            usual = upper = longest = max(usual, min(end - start - compiling, step.may_take))
            is_exact = False
        return _Timing(
            since, end, start - since, compiling, work, expected, usual, upper, longest, took, took - usual, is_exact
        )

    def _is_mildly_slow(self, timing: _Timing) -> bool:
        """Whether it is slow enough for a slowdown that lasts. Only a step of known work can begin one."""
        if timing.took <= MILD_FACTOR * timing.usual or timing.took <= self._mild_factor * timing.usual:
            return False
        if self.open is None:
            return timing.is_known
        return timing.expected is not None and timing.expected.is_close

    @property
    def _mild_factor(self) -> float:
        return min(SLOW_FACTOR, max(MILD_FACTOR, 1 + MILD_NOISES * self.cost.noise))

    def _is_excused(self, timing: _Timing) -> bool:
        if timing.compiling:
            return False
        return self._has_shared_its_process(timing.since) or self._stutter.explains(timing.excess, timing.end)

    def _has_shared_its_process(self, since: int) -> bool:
        """Another engine of its process has been at work, as when `generate()` is called on several threads."""
        others = (it for it in self._all_steps if it is not self._steps and it.scheduler.pid == self._scheduler.pid)
        return any(steps.in_flight or steps.last_progress > since for steps in others)

    def _add_slow(self, step: Step, timing: _Timing, is_sharp: bool) -> Slowdown:
        before = self._marks[0]
        if self.open is not None and self.open.is_apart_from(timing.excess):
            # The step at the boundary may hold the launch of either, and the one with the longer pause gets it.
            before = before if timing.excess > self.open.longest else self._marks[1]
            self.close(before)
        if (found := self.open) is None:
            found, self._mark_before_open = Slowdown(step.number, timing.since, timing.since), before
            self._rested_in_open = 0
        found.rested = self._rested_in_open
        self.open, self._normal_in_a_row, is_pause = found, 0, timing.is_pause()
        self._unlearnt.append(timing)
        # Until then, another step like this one would make the whole stretch slow.
        self._recovers_at = 0 if is_pause else timing.end + round(min(timing.excess, HICCUP_NS) / (SLOW_FACTOR - 1))
        found.add_step(step, timing.end, timing.excess, timing.compiling, is_pause)
        found.grade(timing.excess if is_sharp else 0, timing.is_known, timing.took)
        if found.has_lasted:
            self._accept_as_normal(found, step)
        return found

    def _accept_as_normal(self, found: Slowdown, step: Step) -> None:
        found.is_new_normal = True
        self.close()
        is_every_step = found.steps > 0.75 * (step.number - found.first_step)
        self.cost, self._stutter = CostModel(), Stutter(0 if is_every_step else found.lost // found.steps, found.end)

    def _add_normal(self, found: Slowdown, step: Step, timing: _Timing) -> None:
        """An ordinary step while a slowdown is open."""
        if timing.took > self._mild_factor * timing.usual and not timing.is_known:
            return  # its work is too new to say whether the slowdown goes on
        self._normal_in_a_row += 1
        # A worker that runs ahead can hold up one step's result with its call for the next.
        if step.start is not None and min(step.end, found.end) - step.start > timing.usual:
            found.add_call(step)
        if self._normal_in_a_row >= STEPS_TO_RECOVER and timing.end >= self._recovers_at:
            self.close()
        # The device may have run the first such step while the step before was held up.
        if timing.is_exact and self._normal_in_a_row > 1:
            self.cost.learn(timing.workload, timing.took, timing.expected)

    def _learn(self, timing: _Timing) -> None:
        self.cost.learn(timing.workload, took := timing.took, timing.expected)
        _, before, now = self._marks
        if now.host - before.host <= 2 * took:  # otherwise it includes some of a wait that was not counted
            share = 1 / now.steps if now.steps < 16 else 1 / 16
            self._usual_host += (now.host - before.host - self._usual_host) * share
            self._usual_launching += (now.launching - before.launching - self._usual_launching) * share
            self._usual_step += (took - self._usual_step) * share

    def _locate_loss(self, found: Slowdown, then: _Mark, now: _Mark) -> None:
        """Say which of the loop's activities grew."""
        # Usual times are scaled by the expected time: a worker that waits in its call takes as long as its step.
        scale = (now.expected - then.expected) / (self._usual_step or 1)
        found.more_launching = round(now.launching - then.launching - scale * self._usual_launching)
        found.more_outside = round(now.host - then.host - scale * self._usual_host) - found.more_launching
        found.device_wait = now.device_wait - then.device_wait
        found.shows_device_wait = self._usual_host < 0.8 * self._usual_step
