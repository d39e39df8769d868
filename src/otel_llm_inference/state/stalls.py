"""Notices that an engine makes no progress, and when it does again."""

from typing import NamedTuple

from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.freezes import Freezes
from otel_llm_inference.state.steps.step import Step


class Stall(NamedTuple):
    """A time in which an engine has work and makes no progress."""

    since: int
    step: Step | None  # that has not ended, or none if requests wait and no step is run


class StallObserver:
    """The notices of stalls."""

    def stall_began(self, engine: Engine, stall: Stall, time: int) -> None: ...

    def stall_ended(self, engine: Engine, stall: Stall, time: int) -> None:
        """The engine has recovered. One that ends while it is stalled gives no such notice."""


class Stalls:
    """The stalls of a launch's engines. With a limit of 0 seconds there are none."""

    def __init__(self, seconds: int, freezes: Freezes, observer: StallObserver) -> None:
        self.current: dict[str, Stall] = {}  # by engine
        self.are_sought = seconds > 0
        self._limit = seconds * 10**9
        self._freezes = freezes
        self._observer = observer
        self._excused_until: dict[str, int] = {}

    def check(self, engine: Engine, time: int, is_excused: bool) -> None:
        """`is_excused`: its silence has another explanation, such as a compile."""
        steps, has_work = engine.steps, engine.scheduler.has_queued_work
        step = steps.running()
        if has_work and steps.failed and steps.ranks_in(steps.failed):
            step = steps.failed  # one rank raised, and the others wait for it in a collective
        if stall := self.current.get(engine.key):
            self._look_for_recovery(engine, stall, step, time)
        elif is_excused or engine.has_ended or not (step or has_work):
            self._excused_until[engine.key] = time
        else:
            self._look_for_stall(engine, step, time)

    def forget(self, engine: Engine) -> None:
        self.current.pop(engine.key, None)
        self._excused_until.pop(engine.key, None)

    def _look_for_stall(self, engine: Engine, step: Step | None, time: int) -> None:
        # A plain module's calls run side by side, so another's progress says nothing of this one.
        progress = 0 if step and step.is_plain else engine.steps.last_progress
        work_began = step.time if step else engine.scheduler.has_had_work_since
        since = max(self._excused_until.get(engine.key, 0), progress, work_began)
        if 0 < self._limit < self._freezes.elapsed(since, time):
            stall = self.current[engine.key] = Stall(since, step)
            if step:
                step.incident = "stall"
            self._observer.stall_began(engine, stall, time)

    def _look_for_recovery(self, engine: Engine, stall: Stall, step: Step | None, time: int) -> None:
        steps = engine.steps
        has_moved = steps.last_progress > stall.since and not (stall.step and stall.step.is_plain)
        is_over = not engine.scheduler.has_queued_work
        if stall.step:
            is_over = stall.step is not step and stall.step.number not in steps.in_flight
        if engine.has_ended and (steps.failed or not has_moved):
            del self.current[engine.key]
        elif has_moved or is_over:
            del self.current[engine.key]
            self._excused_until[engine.key] = time
            self._observer.stall_ended(engine, stall, time)
