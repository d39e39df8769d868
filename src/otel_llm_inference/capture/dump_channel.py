"""A process's way to its dump writer, and the thread that reports the dump's cost and losses."""

import atexit
import json
import marshal
import os
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path
from typing import Any

from otel_llm_inference import launch, native
from otel_llm_inference.dump.queue import Sender
from otel_llm_inference.journal.events import DumpWorked
from otel_llm_inference.log import logger, printable
from otel_llm_inference.otel_setup import sdk_setup

QUEUE_BYTES = 64 << 20
_EXIT_SECONDS = 2
# The first process leaves at once, so the second is outside the process tree that vLLM kills.
_PROGRAM = """\
import os, sys
if os.fork(): os._exit(0)
sys.path.append(sys.argv[1])
from otel_llm_inference.dump.writer import main
main(*sys.argv[2:])
"""


class Channel:
    """This process's queue to its dump writer, with the thread that reports on it."""

    def __init__(self) -> None:
        chosen = launch.settings
        self.sender = Sender(QUEUE_BYTES)
        limits = chosen.dump_file_megabytes << 20, chosen.dump_backups, chosen.dump_total_megabytes << 20
        arguments = Path(__file__).parents[2], chosen.dump_dir, *self.sender.receiver_fds, *limits
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _PROGRAM, *map(str, arguments)],
                bufsize=0,  # a buffer has a lock, which a fork could inherit while it is held
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=self.sender.receiver_fds,
                start_new_session=True,
            )
        except OSError:
            self.sender.close()
            raise
        self._nanoseconds = self.queue_full = self._write_failed = 0
        self.to_restate: set[str] = set()
        self.ended_dumps: deque[str] = deque()  # finalisers add to it, so it cannot take the lock
        self._lock = threading.RLock()
        self._reported: DumpWorked | None = None
        self._next_report = 0
        self._warned: set[str] = set()
        self._listener = threading.Thread(target=self._listen, name="otel-llm-inference-dump", daemon=True)
        self._listener.start()
        logger.warning(
            "The input dump is on. The files in %s hold prompts and outputs, as token ids that anyone can decode.",
            printable(chosen.dump_dir),
        )

    @property
    def has_caught_up(self) -> bool:
        return self.sender.is_open and self.sender.is_empty

    def send(self, dump: str, records: list[Any] | None) -> bool:
        message = marshal.dumps((dump, records), 2)  # later versions spend time on finding repeated objects
        with self._lock:
            is_sent = self.sender.put(message)
            is_full = self.sender.is_open and not is_sent
        if is_full:
            self._warn("its queue is full, since the disk is slower than the engine")
        return is_sent

    def spent(self, start: int, end: int) -> None:
        self._nanoseconds += end - start
        if end >= self._next_report:  # the listener hears nothing from a writer that is stuck or dead
            self._next_report = end + 10**9
            self._report()

    def close(self, wait: bool) -> None:
        if not wait:  # in a forked child, which must not keep the writer alive
            self._lock = threading.RLock()
        with self._lock:
            self.sender.close()
        if wait:
            with sdk_setup.exit_wait() as seconds:
                self._listener.join(min(seconds, _EXIT_SECONDS))
            self._report()

    def _listen(self) -> None:
        self._process.wait()
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                news = json.loads(line)
                self._write_failed = news["lost"]
                self.to_restate.update(news["restate"])
                self.to_restate.intersection_update(news["restate"])
                if news["trouble"]:
                    self._warn(news["trouble"])
                while self.ended_dumps and self.send(self.ended_dumps[0], None):
                    self.ended_dumps.popleft()
                self._report()
        with self._lock:
            if self.sender.is_open:
                self.sender.close()
                self._warn("its writer's process has ended, so no more is written")

    def _report(self) -> None:
        if native.extension is not None:
            self._nanoseconds += native.extension.take_dump_nanoseconds()
        totals = DumpWorked(self._nanoseconds, self.queue_full, self._write_failed)
        if totals != self._reported:
            self._reported = totals
            launch.record(totals)

    def _warn(self, cause: str) -> None:
        kind = cause.partition(":")[0]  # without the file's name
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning("The input dump is losing records: %s. The engine is not affected.", printable(cause))


_channel: Channel | None = None
_opening = threading.Lock()


def channel() -> Channel:
    global _channel
    with _opening:
        if _channel is None:
            _channel = Channel()
            atexit.register(close)  # now, so that it runs before the journal closes
        return _channel


def close(wait: bool = True) -> None:
    global _channel, _opening
    closing, _channel, _opening = _channel, None, threading.Lock()
    if closing is not None:
        closing.close(wait)


os.register_at_fork(after_in_child=lambda: close(wait=False))
