"""Which of the errors and deaths among a start-up's processes came first, and so caused the others."""

from typing import NamedTuple

from otel_llm_inference.journal.events import StartupFailed

KILLED = "killed", "the process was killed, aborted or hit a segmentation fault"
# A process's end is noticed a little late, so another can have complained of it by then.
NOTICE_NS = 1_000_000_000


class Failure(NamedTuple):
    """One process's error, or its silent end."""

    time: int
    pid: int
    event: StartupFailed


class Failures:
    """The last failure of each process of one start-up."""

    def __init__(self, trace_id: int) -> None:
        self._trace_id = trace_id
        self._members: dict[int, tuple[str | None, int | None]] = {}  # each process's role and rank
        self._errors: dict[int, Failure] = {}
        self._deaths: list[Failure] = []

    def takes_part(self, pid: int, role: str | None = None, rank: int | None = None) -> None:
        known_role, known_rank = self._members.get(pid, (None, None))
        self._members[pid] = role or known_role, known_rank if rank is None else rank

    def raised(self, event: StartupFailed, time: int, pid: int) -> None:
        """If the process had raised another error before, it caught that one."""
        self.takes_part(pid, event.role, event.rank)
        self._errors[pid] = Failure(time, pid, event)

    def went_on(self, pid: int) -> None:
        """The process has finished a task, so it caught whatever it had raised."""
        self._errors.pop(pid, None)

    def killed(self, pid: int, time: int) -> None:
        if pid in self._members and pid not in self._errors:
            event = StartupFailed(self._trace_id, KILLED, False, "", (), *self._members[pid])
            self._deaths.append(Failure(time, pid, event))

    def who(self, pid: int) -> tuple[str | None, int | None]:
        return self._members[pid]

    def first(self) -> Failure | None:
        """An engine that gives up kills its other processes, so a death counts only if one was complained of."""
        errors = sorted(self._errors.values(), key=_time)
        own = [each for each in errors if not each.event.is_second_hand]
        if complaint := next((each for each in errors if each.event.is_second_hand), None):
            own += [each for each in self._deaths if each.time <= complaint.time + NOTICE_NS]
        return min(own, key=_time, default=complaint)


def _time(failure: Failure) -> int:
    return failure.time
