"""A thread in each process. Twice a second it flushes, repairs the journal, and answers or replaces the reporter."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from otel_llm_inference.blackbox.location import LaunchFolder
from otel_llm_inference.journal import doorbell, layout
from otel_llm_inference.journal.doorbell import Doorbell
from otel_llm_inference.journal.writer import JournalWriter
from otel_llm_inference.launch import gc_time, stack_sampler
from otel_llm_inference.launch.gil import GilWatch
from otel_llm_inference.log import logger

WAKE_SECONDS = 0.5
SAMPLE_SECONDS = 0.017  # out of step with round step times
RETRY_SECONDS = 5.0
WARNING_SECONDS = 600.0


class Repair:
    """The repairs of one process's journal, which gets a new file when it is removed or emptied, or its disk fills."""

    def __init__(self, writer: JournalWriter) -> None:
        self._writer, self._folder = writer, LaunchFolder(writer.path.parent)
        self._lock = threading.Lock()
        self._next_try = 0.0
        self._next_warnings: dict[tuple[str, bool], float] = {}  # by fault, and whether its repair worked

    def run(self, is_last_chance: bool = False) -> bool:
        """Return whether the journal has got a new file."""
        with self._lock:
            if (time.monotonic() < self._next_try and not is_last_chance) or not (fault := self._writer.fault()):
                return False
            try:
                self._folder.restore()
                self._writer.renew()
            except OSError as error:
                self._next_try = time.monotonic() + RETRY_SECONDS
                self._warn(fault, error)
                return False
            self._warn(fault, None)
            return True

    def _warn(self, fault: str, error: OSError | None) -> None:
        if time.monotonic() >= self._next_warnings.get((fault, error is None), 0):
            self._next_warnings[fault, error is None] = time.monotonic() + WARNING_SECONDS
            outcome = f"and a new one cannot be made yet: {error}" if error else "so a new one has taken its place"
            logger.warning(
                "The journal %s %s. The engine is not affected, and llm_inference.dropped counts any loss. Set "
                "OTEL_LLM_INFERENCE_JOURNAL_DIR to a folder that has room and that nothing cleans.",
                self._writer.path,
                f"{fault}, {outcome}",
            )


class Watchdog:
    """The thread that looks after this process's journal and its reporter."""

    def __init__(self, writer: JournalWriter, check_reporter: Callable[[], None], flush: Callable[[], None]) -> None:
        self._writer, self._header = writer, writer.header
        self._check_reporter, self._flush = check_reporter, flush
        self.repair, self._doorbell = Repair(writer), Doorbell(writer.path)
        self._is_stopped = False
        gc_time.count_in(writer.header)
        self._thread = threading.Thread(target=self._run, name="otel-llm-inference watchdog", daemon=True)
        with suppress(RuntimeError):  # out of threads, or the interpreter is exiting
            self._thread.start()

    def _run(self) -> None:
        due, gil = time.monotonic() + WAKE_SECONDS, GilWatch()
        while not self._is_stopped:
            is_sampling = time.monotonic_ns() < self._header[layout.SAMPLE_UNTIL_WORD]
            with suppress(RuntimeError):  # a thread began or ended meanwhile
                for event in filter(None, [gil.look(is_sampling), *(stack_sampler.sample() if is_sampling else ())]):
                    self._writer.append([event])
            if time.monotonic() >= due:
                self._do_chores()
                due = time.monotonic() + WAKE_SECONDS
            self._doorbell.wait(SAMPLE_SECONDS if is_sampling else max(0, due - time.monotonic()))

    def _do_chores(self) -> None:
        self._writer.ring.tend()
        with suppress(OSError):
            if self.repair.run():
                self._doorbell.close()
                self._doorbell = Doorbell(self._writer.path)
        with suppress(OSError):
            if (asked := self._header[layout.STACKS_ASKED_WORD]) != self._header[layout.STACKS_GIVEN_WORD]:
                doorbell.write_stacks(self._writer.path)
                self._header[layout.STACKS_GIVEN_WORD] = asked
        with suppress(OSError):
            self._check_reporter()
        self._flush()

    def stop(self) -> None:
        self._is_stopped = True
        self._doorbell.ring()
        if self._thread.is_alive():
            self._thread.join(WAKE_SECONDS)
        self.close()

    def close(self) -> None:
        """A forked child, which has no such thread, calls only this."""
        gc_time.count_in(None)
        self._doorbell.close()
