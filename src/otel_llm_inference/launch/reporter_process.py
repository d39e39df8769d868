"""Keeps a reporter running, as a process outside the engine's process tree, which vLLM kills at shutdown."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from otel_llm_inference.journal.heartbeat import Heartbeat, Progress
from otel_llm_inference.launch import digest_key
from otel_llm_inference.log import logger
from otel_llm_inference.otel_setup import injected_sdk

SILENT_CHECKS = 20  # counted in checks and not in seconds, so that a suspended machine is no silence
MISSING_CHECKS = 4  # a reporter that is alive puts its heartbeat back well within these
# The first process leaves at once, so the second is nobody's child. Arguments: folder, heartbeat, path.
_PROGRAM = """\
import os, sys
if os.fork(): os._exit(0)
sys.path[:] = sys.argv[3:]
from otel_llm_inference.reporter.process import main
main(*sys.argv[1:3])
"""

_open_heartbeats: set[Heartbeat] = set()


class ReporterProcess:
    """A launch's reporter process, which is replaced if it dies or falls silent."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen = Progress()
        self._silent_checks = self._missing_checks = 0
        self._replacements = 0
        self._next_replacement = 0.0

    def start(self) -> None:
        with self._heartbeat() as heartbeat:
            if heartbeat.take():
                self._spawn(heartbeat)

    def check(self) -> None:
        """Any process of the launch may call this. Whichever gets the heartbeat starts the replacement."""
        try:
            self._replace_if_dead()
            self._missing_checks = 0
        except FileNotFoundError:
            self._missing_checks += 1
            if self._missing_checks >= MISSING_CHECKS:
                Heartbeat.create(self._folder, self._seen if self._seen.launcher else None)

    def _replace_if_dead(self) -> None:
        with self._heartbeat() as heartbeat:
            progress = heartbeat.read()
            is_silent = progress == self._seen and heartbeat.is_writable()
            self._seen, self._silent_checks = progress, self._silent_checks + 1 if is_silent else 0
            if time.monotonic() >= self._next_replacement and heartbeat.take():
                self._replacements += 1
                self._next_replacement = time.monotonic() + min(300, 2**self._replacements)
                if self._replacements <= 3:
                    logger.warning("The reporter has ended, and is replaced. The engine is not affected.")
                self._spawn(heartbeat)
            elif self._silent_checks == SILENT_CHECKS and progress.pid and not heartbeat.take():
                os.kill(progress.pid, signal.SIGKILL)

    def finish(self, seconds: float) -> None:
        """Wait, briefly, until this process's events are sent."""
        deadline = time.monotonic() + seconds
        with suppress(OSError):  # the folder is gone once all is sent
            self.start()
            self._wake()
            while time.monotonic() < deadline:
                with self._heartbeat() as heartbeat:
                    if heartbeat.read().launcher_sent or heartbeat.take():
                        return
                time.sleep(0.02)

    def _wake(self) -> None:
        """Nobody would be left to replace a stopped reporter, and it holds the engine's stdout open."""
        with self._heartbeat() as heartbeat:
            if pid := heartbeat.read().pid:
                os.kill(pid, signal.SIGCONT)

    @contextmanager
    def _heartbeat(self) -> Iterator[Heartbeat]:
        _open_heartbeats.add(heartbeat := Heartbeat.of(self._folder))
        try:
            yield heartbeat
        finally:
            _open_heartbeats.discard(heartbeat)
            heartbeat.close()

    def _spawn(self, heartbeat: Heartbeat) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("there is no Python interpreter to run it")
        heartbeat.note(pid=0)
        self._seen = heartbeat.read()
        path = injected_sdk.reporter_path()
        # -S keeps sitecustomize, and so the launcher's instrumentation, out of the reporter.
        code = subprocess.call(
            [sys.executable, "-S", "-c", _PROGRAM, str(self._folder), str(heartbeat.fd), *path],
            stdin=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name != digest_key.VARIABLE},
            pass_fds=[heartbeat.fd],
            start_new_session=True,
        )
        if code:
            raise OSError(f"{sys.executable} exited with status {code}")


def _close_inherited_heartbeats() -> None:
    """A child that kept one would keep the lock, and a dead reporter would pass for alive."""
    while _open_heartbeats:
        _open_heartbeats.pop().close()


os.register_at_fork(after_in_child=_close_inherited_heartbeats)
