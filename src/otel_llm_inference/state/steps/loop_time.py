"""Where an engine's loop spends its wall time. Each moment is counted once, when it is known what it went to."""

from collections import defaultdict

from otel_llm_inference.schema import attr, registry

SCHEDULING, LAUNCHING, DEVICE_WAIT, OUTPUTS, OTHER, IDLE = _ALL = registry.ATTRIBUTES[attr.ACTIVITY].values


class LoopTime:
    """The running split of one loop's wall time by activity."""

    def __init__(self, nanoseconds: defaultdict[str, int]) -> None:
        self._nanoseconds = nanoseconds
        self.host = self.launching = 0  # running totals, the first of all but waiting for the device, and idling
        self.device_wait = 0
        self._counted_until: int | None = None
        self._launched_until = 0  # by a worker in the loop's own process
        self._is_idle = self._has_ended = self._is_awaiting_result = False
        self.is_starved = False  # its last pass scheduled nothing

    def work_changed(self, has_work: bool, time: int) -> None:
        self._count(IDLE if self._is_idle else OTHER, time)
        self._is_idle = not has_work

    def scheduled(self, began: int, time: int, is_in_pipeline: bool) -> None:
        if began and SCHEDULING not in self._nanoseconds:
            for activity in _ALL:
                self._nanoseconds[activity] += 0
        is_waiting = began and (self._is_awaiting_result or is_in_pipeline)
        if self._launched_until > (self._counted_until or 0):
            self._count(LAUNCHING, min(self._launched_until, began or time))
        self._count(IDLE if self._is_idle else DEVICE_WAIT if is_waiting else OTHER, began or time)
        self._count(SCHEDULING, time)
        self._is_idle, self.is_starved, self._is_awaiting_result = False, False, True

    def launched_in_loop(self, end: int) -> None:
        self._launched_until = end

    def waited_in_launch(self, until: int) -> None:
        """The launch of the following step was waiting for the device, which ran the step that completes next."""
        self._count(DEVICE_WAIT, until)

    def completed(self, launched: int, awaited: int, arrived: int, time: int) -> None:
        """`launched`: when the step's own workers returned. While one has not, it is the host that is waited for."""
        is_awaited_in_call = awaited > (self._counted_until or 0)
        self._count(
            LAUNCHING, min(arrived or time, awaited if is_awaited_in_call else max(launched, self._launched_until))
        )
        self._count(DEVICE_WAIT, arrived)
        self._count(OUTPUTS if arrived else OTHER, time)
        self._is_awaiting_result = False

    def tick(self, time: int) -> None:
        if self._is_idle:
            self._count(IDLE, time)

    def gap(self, time: int) -> None:
        self._count(OTHER, time)
        self._is_awaiting_result = False

    def end(self, time: int) -> None:
        self._count(IDLE if self._is_idle else OTHER, time)
        self._has_ended = True

    def _count(self, activity: str, until: int) -> None:
        if self._counted_until is None:
            self._counted_until = until or None
        elif until > self._counted_until and not self._has_ended:
            spent, self._counted_until = until - self._counted_until, until
            self._nanoseconds[activity] += spent
            if activity == DEVICE_WAIT:
                self.device_wait += spent
            elif activity != IDLE:
                self.host += spent
                self.launching += spent if activity == LAUNCHING else 0
