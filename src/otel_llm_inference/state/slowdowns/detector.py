"""Finds runs of steps that took longer than their workload explains, and long pauses."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, deque
from operator import itemgetter
from typing import TYPE_CHECKING

from msgspec import Struct

from otel_llm_inference.state.slowdowns.pace import Expected, Pace, Workload
from otel_llm_inference.state.slowdowns.stutter import Stutter
from otel_llm_inference.state.steps.step import Step

if TYPE_CHECKING:
    from otel_llm_inference.state.engine import Engine

SLOW_FACTOR = 1.5
MIN_EXCESS_NS = 1_000_000
PAUSE_NS = 200_000_000
HICCUP_NS, HICCUP_FACTOR = 100_000_000, 3
RUN_STEPS, RUN_LOSS_NS = 6, 40_000_000
BURST_STEPS, BURST_LOSS_NS = 3, 250_000_000
STEPS_TO_RECOVER = 4
APART_NS, APART_FACTOR = 500_000_000, 8  # a pause that is so much longer than a run's steps has a cause of its own
NEW_NORMAL_NS, NEW_NORMAL_STEPS = 30_000_000_000, 30
OVERDUE_NS = 60_000_000
MAX_REQUESTS = MAX_CALLS = 4096


class _Mark(Struct, gc=False):
    """The loop's running totals after a step."""

    steps: int
    host: int  # all but waiting for the device, and idling
    launching: int
    device_wait: int
    expected: int


class Verdict(Struct, gc=False):
    """On one step, with the gap before it."""

    since: int
    end: int
    compiling: int
    lost: int
    is_confirmed: bool  # it is in a slowdown
    is_suspected: bool  # it may yet turn out to be


class Slowdown:
    def __init__(self, first_step: int, start: int) -> None:
        self.first_step, self.start, self.end = first_step, start, start
        self.steps = self.lost = self.expected = 0  # of the slow steps alone
        self.compiling = self.longest = 0
        self.requests: dict[str, None] = {}
        self.rank_times: Counter[int] = Counter()
        self.calls: list[tuple[int, int]] = []  # when the workers were in its first slow steps
        self.has_pause = self.is_new_normal = False
        # How much more than usual the loop spent outside the workers' calls, and in them.
        self.more_outside = self.more_launching = 0
        self.device_wait = 0
        self.shows_device_wait = False  # its workers return before their device has finished

    @property
    def is_real(self) -> bool:
        least_loss = RUN_LOSS_NS if self.steps >= RUN_STEPS else BURST_LOSS_NS
        return self.has_pause or (self.steps >= BURST_STEPS and self.lost >= least_loss)

    def is_apart_from(self, excess: int) -> bool:
        less, more = sorted((excess, self.lost // self.steps))
        return more >= max(APART_NS, APART_FACTOR * less)

    def add_call(self, step: Step) -> None:
        self.rank_times.update(step.returned)
        if step.start is not None and len(self.calls) < MAX_CALLS:
            self.calls.append((step.start, step.end))

    def is_in_call(self, time: int) -> bool:
        at = bisect_right(self.calls, time, key=itemgetter(0))
        return at > 0 and time <= self.calls[at - 1][1]


class Slowdowns:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.pace = Pace()
        self._last_end = self._unread = 0
        self._open: Slowdown | None = None
        self._unlearnt: list[tuple[Workload, int]] = []
        self._normal_in_a_row = self._recovers_at = 0
        self._stutter = Stutter()
        # A launch is counted a step before its result, so a slowdown is measured from the older of these.
        self._marks = deque([_Mark(0, 0, 0, 0, 0)] * 3, maxlen=3)
        self._before = self._marks[0]
        self._last_decode: int | None = None
        self._usual_host = self._usual_launching = self._usual_step = 0.0

    def interrupt(self) -> None:
        """The time until the next step is not the loop's fault: it rests, has nothing that can run, or is not seen."""
        self._last_end = 0

    def work_lay_unread(self, nanoseconds: int) -> None:
        """An idle engine reads a request at once."""
        self._unread = nanoseconds if nanoseconds >= PAUSE_NS else 0

    def completed(self, step: Step, start: int, end: int, picked_up: int) -> Verdict:
        since = min(start, self._last_end) if self._last_end else start - self._unread
        self._unread = 0
        self._last_end = end if self._engine.has_queued_work else 0
        loop, took = self._engine.loop, end - since
        compiling = sum(stop - begin for begin, stop in step.compile_wait.until(end)) if step.compile_wait else 0
        if (expected := self.pace.expect(step.workload)) is None:
            usual = longest = max(0, end - start - compiling)
        else:
            usual, longest = expected.usual, expected.longest
        # Where the pace is only a bound, a process that was seen not to run tells more.
        if took >= PAUSE_NS and self.pace.known(step.workload) is None:
            halted = self._engine.observer.time_halted(self._engine, since, end)
            if halted >= max(PAUSE_NS, took / 2) and took - halted < usual:
                usual = longest = max(0, took - halted)
        excess, last = took - usual, self._marks[-1]
        self._marks.append(_Mark(last.steps + 1, loop.host, loop.launching, loop.device_wait, last.expected + usual))
        is_pause = excess >= PAUSE_NS and (took > longest or max(start - since, compiling) >= PAUSE_NS)
        is_pause |= expected is not None and excess >= HICCUP_NS and took > HICCUP_FACTOR * usual
        is_run = expected is not None and excess > MIN_EXCESS_NS and took > SLOW_FACTOR * usual
        step.usual = usual
        # The device may have run for all the time that its result lay unread, so `took` is then only a lower bound.
        is_timed = picked_up - end <= 2 * took
        if is_timed and not step.workload.prefill_tokens:
            self._last_decode = min(usual, took)
        is_slow = (is_pause or is_run) and (
            compiling > 0 or not (self._engine.has_had_company(since) or self._stutter.explains(excess, end))
        )
        if is_slow:
            self._add(step, since, end, excess, is_pause, compiling)
        elif self._open is None:
            if is_timed:
                self._learn(step.workload, took)
        else:
            self._normal_in_a_row += 1
            # A worker that runs ahead can hold up one step's result with its call for the next.
            if step.start is not None and min(step.end, self._open.end) - step.start > usual:
                self._open.add_call(step)
            if self._normal_in_a_row >= STEPS_TO_RECOVER and end >= self._recovers_at:
                self.close()
            if (
                is_timed and self._normal_in_a_row > 1
            ):  # else its device may have run it while the step before was held up
                self.pace.learn(step.workload, took)
        is_suspected = self._open is not None and not self._open.is_real
        is_confirmed = not is_suspected and (is_slow or self._open is not None)
        return Verdict(since, end, compiling, excess * is_slow, is_confirmed, is_suspected)

    def without_prefills(self, workload: Workload) -> int | None:
        """What a step of its decoding requests alone takes."""
        return self.pace.known(Workload(0, workload.decode_tokens, workload.context, 0)) or self._last_decode

    def is_under_way(self, time: int) -> bool:
        if self._open is not None and not self._normal_in_a_row and self._open.steps > 1:
            return True
        step = next(iter(self._engine.steps.in_flight.values()), None)
        since = self._last_end or (step.time if step else 0)
        if not since or not self._engine.has_queued_work or time - since < OVERDUE_NS:
            return False
        expected = self.pace.expect(step.workload) if step else Expected(0, 0)
        return expected is not None and time - since > expected.longest + OVERDUE_NS

    def tick(self) -> None:
        if self._open is not None and not self._engine.has_work():
            self.close()

    def close(self, mark: _Mark | None = None) -> None:
        found, self._open = self._open, None
        if found is None:
            return
        # What keeps coming back for one workload is that workload's pace. The median outvotes the rest.
        for workload, took in self._unlearnt if found.steps < BURST_STEPS or not found.is_real else ():
            self.pace.learn(workload, took)
        self._unlearnt = []
        if found.is_real:
            now, then = mark or self._marks[-1], self._before
            # As shares of the expected time, since a worker that waits in its call takes as long as its step.
            scale = (now.expected - then.expected) / (self._usual_step or 1)
            found.more_launching = round(now.launching - then.launching - scale * self._usual_launching)
            found.more_outside = round(now.host - then.host - scale * self._usual_host) - found.more_launching
            found.device_wait = now.device_wait - then.device_wait
            found.shows_device_wait = self._usual_host < 0.8 * self._usual_step
            self._engine.observer.slowdown_ended(self._engine, found)

    def _add(self, step: Step, start: int, end: int, excess: int, is_pause: bool, compiling: int) -> None:
        before = self._marks[0]
        if self._open is not None and self._open.is_apart_from(excess):
            before = before if excess > self._open.longest else self._marks[1]  # the pause keeps all that may be its
            self.close(before)
        if (found := self._open) is None:
            found, self._before = Slowdown(step.number, start), before
        self._open, self._normal_in_a_row = found, 0
        self._unlearnt.append((step.workload, end - start))
        # Until then, another like it would make the whole stretch slow.
        self._recovers_at = 0 if is_pause else end + round(min(excess, HICCUP_NS) / (SLOW_FACTOR - 1))
        found.longest = max(found.longest, excess)
        found.end, found.steps, found.lost = end, found.steps + 1, found.lost + excess
        found.expected += step.usual
        found.compiling += compiling
        found.has_pause |= is_pause
        found.add_call(step)
        if len(found.requests) < MAX_REQUESTS:
            found.requests.update(dict.fromkeys(step.requests))
        if end - found.start > NEW_NORMAL_NS and found.steps >= NEW_NORMAL_STEPS and found.lost > found.compiling * 2:
            found.is_new_normal = True
            self.close()
            is_every_step = found.steps > 0.75 * (step.number - found.first_step)
            self.pace, self._stutter = Pace(), Stutter(0 if is_every_step else found.lost // found.steps, end)

    def _learn(self, workload: Workload, took: int) -> None:
        self.pace.learn(workload, took)
        _, before, now = self._marks
        if now.host - before.host <= 2 * took:  # else it has some of a wait that was not counted
            share = 1 / now.steps if now.steps < 16 else 1 / 16
            self._usual_host += (now.host - before.host - self._usual_host) * share
            self._usual_launching += (now.launching - before.launching - self._usual_launching) * share
            self._usual_step += (took - self._usual_step) * share
