"""Tells a crash from a shutdown."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from otel_llm_inference.journal.events import EngineStopping, ProcessEnding
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.steps import novelty, suspects
from otel_llm_inference.state.steps.step import Step

KILLED = "killed"
_ASKED_TO_STOP = (None, "SystemExit", "KeyboardInterrupt", "CancelledError")


class Crash(NamedTuple):
    """The end of an engine in the middle of its work."""

    pid: int
    error_type: str  # or KILLED, if the process said nothing
    device_fault: str  # empty for an ordinary error
    suspects: list[Step]  # the likeliest first
    in_words: str
    message: str  # the error's, without values
    members: list[novelty.Member]  # of the likeliest step, the most unusual first
    unusual: list[str]  # what was new in that step, in sentences

    @property
    def step(self) -> Step | None:
        return self.suspects[0] if self.suspects else None


class CrashObserver:
    """The notice of a crash."""

    def crashed(self, engine: Engine, crash: Crash, time: int) -> None:
        """The steps that were in flight are still as the crash found them, and are ended next."""


class Crashes:
    """How a launch's processes and engines have ended."""

    def __init__(self, observer: CrashObserver) -> None:
        self._observer = observer
        self._endings: dict[int, str | None] = {}  # the exception with which each process has said that it leaves
        # By instance. From outside such a death is like a SIGTERM, so it is a crash only if the rest then fails.
        self._killed_while_idle: dict[str, tuple[Engine, int]] = {}
        self._device_faults: dict[int, str] = {}  # of the processes that have said that they leave with one
        self._messages: dict[int, str] = {}  # of the errors with which processes leave
        self._lost: set[str] = set()
        self._crashed: set[str] = set()

    def engine_lost(self, instance: str, time: int) -> None:
        """A front end stops because its engine has died."""
        self._lost.add(instance)
        if instance in self._killed_while_idle and instance not in self._crashed:
            self._crash(*self._killed_while_idle[instance], KILLED, time)

    def engine_stopping(self, engine: Engine, event: EngineStopping, pid: int, time: int) -> None:
        """After an orderly stop, whatever happens to the engine's processes is no crash."""
        self._note_error(event, pid)
        if (failure := engine.steps.last_failure or event.error_type) not in _ASKED_TO_STOP:
            if engine.instance in self._killed_while_idle:
                self.engine_lost(engine.instance, time)
            if not engine.has_ended:
                self._crash(engine, pid, str(failure), time)
        engine.has_ended = True

    def process_ending(self, event: ProcessEnding, pid: int) -> None:
        self._endings[pid] = self._endings.get(pid) or event.error_type
        self._note_error(event, pid)

    def has_left_word(self, pid: int) -> bool:
        """A process that has ended without saying so was killed."""
        return pid in self._endings

    def _note_error(self, event: EngineStopping | ProcessEnding, pid: int) -> None:
        if event.device_fault:
            self._device_faults[pid] = event.device_fault
        if event.error_type not in _ASKED_TO_STOP:
            self._messages[pid] = event.message

    def process_ended(
        self, engines: Iterable[Engine], pid: int, preparing: Container[str | None], was_unheard: bool, time: int
    ) -> None:
        """`preparing` has the engines that the process was starting or compiling for."""
        ending = self._endings.pop(pid, KILLED)
        for engine in engines:
            if not engine.has_ended:  # nothing is known of how an unheard process ended
                self._judge_end(engine, pid, None if was_unheard else ending, engine.key in preparing, time)
        self._device_faults.pop(pid, None)
        self._messages.pop(pid, None)

    def forget(self, instance: str) -> None:
        self._killed_while_idle.pop(instance, None)
        self._lost.discard(instance)
        self._crashed.discard(instance)

    def _judge_end(self, engine: Engine, pid: int, ending: str | None, is_preparing: bool, time: int) -> None:
        """`ending` is the exception with which the process left, none for a plain exit, or KILLED."""
        scheduler, steps = engine.scheduler, engine.steps
        runs_engine = pid == scheduler.pid or pid in scheduler.ranks.values()
        if not (runs_engine or is_preparing or pid in engine.front_end_pids):
            return
        failure = steps.last_failure if runs_engine and steps.last_failure not in _ASKED_TO_STOP else None
        has_work = is_preparing or steps.has_work() or engine.open_requests.are_awaiting(pid)
        if ending not in _ASKED_TO_STOP and (has_work or failure):
            self._crash(engine, pid, failure or str(ending), time)
        elif failure and has_work:  # it caught the error, and left
            self._crash(engine, pid, failure, time)
        elif ending == KILLED and runs_engine:
            self._killed_while_idle.setdefault(engine.instance, (engine, pid))
            if engine.instance in self._lost:
                self.engine_lost(engine.instance, time)
        engine.has_ended |= pid == scheduler.pid

    def _crash(self, engine: Engine, pid: int, error_type: str, time: int) -> None:
        engine.has_ended = True
        self._crashed.add(engine.instance)
        fault = self._device_faults.pop(pid, "") or suspects.device_fault(engine.steps)
        steps, who = suspects.of_crash(engine.steps, bool(fault), error_type == KILLED), str(pid)
        message, failed = self._messages.pop(pid, ""), engine.steps.failed
        if failed and engine.steps.last_failure == error_type:  # the engine core's own error only passes a worker's on
            message = failed.error_message
        if error_type == KILLED and engine.killed_child is not None:
            pid, name = engine.killed_child
            who = f"{pid} ({name})"
        how = "was killed, aborted or hit a segmentation fault" if error_type == KILLED else f"failed with {error_type}"
        how += f" (device fault: {fault})" if fault else ""
        leaks = "".join(f"; {each.in_words}" for each in engine.cache.miscounts.values())
        words, precedents = f"process {who} {how}{_where(steps, bool(fault))}{leaks}", engine.steps.precedents
        members = novelty.members_of(steps[0], engine.scheduler.requests, precedents) if steps else []
        unusual = novelty.in_words(steps[0], members, precedents) if steps else []
        crash = Crash(pid, error_type, fault, steps, words, message, members, unusual)
        engine.steps.stop_waiting_for_ranks()
        self._observer.crashed(engine, crash, time)
        engine.steps.crashed(crash.step, (error_type, crash.in_words), time)


def _where(steps: list[Step], is_device_fault: bool) -> str:
    if not steps:
        return ""
    first, *others = steps
    words = f"{', probably' * (is_device_fault and bool(others))} in step {first.number}, with {first.batch_in_words}"
    return words + "".join(
        f"; step {each.number}, with {each.batch_in_words}, was on the device too" for each in others
    )
