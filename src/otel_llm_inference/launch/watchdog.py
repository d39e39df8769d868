"""A thread in each process. Twice a second it flushes, repairs the journal, and answers or replaces the reporter."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from otel_llm_inference.journal import layout, stacks
from otel_llm_inference.journal.doorbell import Doorbell
from otel_llm_inference.journal.writer import JournalWriter
from otel_llm_inference.launch import gc_time, stack_sampler
from otel_llm_inference.launch.repair import Repair

WAKE_SECONDS = 0.5
SAMPLE_SECONDS = 0.017  # out of step with round step times


class Watchdog:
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
        due = time.monotonic() + WAKE_SECONDS
        while not self._is_stopped:
            if is_sampling := time.monotonic_ns() < self._header[layout.SAMPLE_UNTIL_WORD]:
                with suppress(RuntimeError):  # a thread began or ended meanwhile
                    for event in stack_sampler.sample():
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
                stacks.write(self._writer.path)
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
