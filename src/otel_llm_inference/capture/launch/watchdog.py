"""A thread in each process that wakes twice a second, to answer the reporter or replace it, and to flush."""

import threading
from collections.abc import Callable
from contextlib import suppress

from otel_llm_inference.journal import layout
from otel_llm_inference.journal.stacks import StackWriter
from otel_llm_inference.journal.writer import JournalWriter

WAKE_SECONDS = 0.5


class Watchdog:
    def __init__(self, writer: JournalWriter, check_reporter: Callable[[], None], flush: Callable[[], None]) -> None:
        self._header, self._ring = writer.header, writer.ring
        self._check_reporter, self._flush = check_reporter, flush
        self.stacks = StackWriter(writer.path)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="otel-llm-inference watchdog", daemon=True)
        with suppress(RuntimeError):  # out of threads, or the interpreter is exiting
            self._thread.start()

    def _run(self) -> None:
        self._header[layout.SIGNAL_THREAD_WORD] = self.stacks.take_signal_here()
        while not self._stop.wait(WAKE_SECONDS):
            with suppress(OSError):
                if (asked := self._header[layout.STACKS_ASKED_WORD]) != self._header[layout.STACKS_GIVEN_WORD]:
                    self.stacks.write()
                    self._header[layout.STACKS_GIVEN_WORD] = asked
                self._ring.page_in()
                self._check_reporter()
            self._flush()

    def stop(self) -> None:
        self._stop.set()
        self._header[layout.SIGNAL_THREAD_WORD] = 0
        if self._thread.is_alive():
            self._thread.join(WAKE_SECONDS)
        self.stacks.close()
