"""Log records that wait for room in a full pipe, so that the thread which logged them need not."""

import logging
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

MAX_RECORDS = 4096
RETRY_SECONDS = 0.1


def is_full(stream: Any) -> bool:
    """Whether a write to this file or descriptor would block, as when nobody reads its pipe."""
    poll = select.poll()
    try:
        poll.register(stream, select.POLLOUT)
        return not poll.poll(0)
    except Exception:  # a program's stream can be any object, and most of those have no descriptor
        return False


class Backlog:
    """A logger's undelivered records. A thread delivers them in order, and lives only while there are any."""

    def __init__(self, deliver: Callable[[logging.LogRecord], None], streams: Callable[[], Iterable[Any]]) -> None:
        self.takes_all = False  # another process can fill a pipe between our look at it and our write
        self._deliver, self._streams = deliver, streams
        self.clear()

    def clear(self) -> None:
        self._records: deque[logging.LogRecord] = deque()
        self._dropped = 0
        self._lock = threading.RLock()

    def submit(self, record: logging.LogRecord) -> None:
        if not (self.takes_all or self._records or self._is_blocked()):
            self._deliver(record)
            return
        with self._lock:
            if len(self._records) >= MAX_RECORDS:
                self._dropped += 1
                return
            self._records.append(record)
            if len(self._records) == 1:
                try:
                    threading.Thread(target=self._run, name="otel-llm-inference log", daemon=True).start()
                except RuntimeError:  # out of threads, or the interpreter is exiting
                    self._records.clear()

    def flush(self, seconds: float = 1) -> None:
        deadline = time.monotonic() + seconds
        while self._records and time.monotonic() < deadline:
            time.sleep(0.01)

    def _is_blocked(self) -> bool:
        return any(map(is_full, self._streams()))

    def _run(self) -> None:
        while True:
            # A thread that blocked in the write would hold the stream's lock, and Python aborts if it exits then.
            while self._is_blocked():
                time.sleep(RETRY_SECONDS)
            with suppress(Exception):  # a handler of the program's has raised
                self._deliver(self._records[0])
            with self._lock:
                last = self._records.popleft()
                if not self._records and not self._dropped:
                    return
                if not self._records:
                    message, count, self._dropped = (
                        "%d log lines were dropped while the log was full.",
                        self._dropped,
                        0,
                    )
                    self._records.append(
                        logging.LogRecord(last.name, logging.WARNING, __file__, 0, message, (count,), None)
                    )
