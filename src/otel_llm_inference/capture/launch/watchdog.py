"""A thread in each process that wakes twice a second, to answer the reporter or replace it, and to flush."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from otel_llm_inference.capture.launch import gc_time, stack_sampler
from otel_llm_inference.journal import layout
from otel_llm_inference.journal.doorbell import Doorbell
from otel_llm_inference.journal.stacks import StackWriter
from otel_llm_inference.journal.writer import JournalWriter

WAKE_SECONDS = 0.5
SAMPLE_SECONDS = 0.017  # out of step with round step times


class Watchdog:
    def __init__(self, writer: JournalWriter, check_reporter: Callable[[], None], flush: Callable[[], None]) -> None:
        self._writer, self._header = writer, writer.header
        self._check_reporter, self._flush = check_reporter, flush
        self._stacks, self._doorbell = StackWriter(writer.path), Doorbell(writer.path)
        self._is_stopped = False
        gc_time.count_in(writer.header)
        self._thread = threading.Thread(target=self._run, name="otel-llm-inference watchdog", daemon=True)
        with suppress(RuntimeError):  # out of threads, or the interpreter is exiting
            self._thread.start()

    def _run(self) -> None:
        self._header[layout.SIGNAL_THREAD_WORD] = self._stacks.take_signal_here()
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
        with suppress(OSError):
            if (asked := self._header[layout.STACKS_ASKED_WORD]) != self._header[layout.STACKS_GIVEN_WORD]:
                self._stacks.write()
                self._header[layout.STACKS_GIVEN_WORD] = asked
            self._writer.ring.page_in()
            self._check_reporter()
        self._flush()

    def stop(self) -> None:
        self._is_stopped = True
        self._header[layout.SIGNAL_THREAD_WORD] = 0
        self._doorbell.ring()
        if self._thread.is_alive():
            self._thread.join(WAKE_SECONDS)
        self.close()

    def close(self) -> None:
        """A forked child, which has no such thread, calls only this."""
        gc_time.count_in(None)
        self._stacks.close()
        self._doorbell.close()
