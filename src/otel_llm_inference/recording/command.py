"""The user's command, run under `opentelemetry-instrument` as if we were not in between."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from otel_llm_inference.recording.errors import NOT_EXECUTABLE, NOT_FOUND, CannotRun

LAUNCHER = "opentelemetry-instrument"
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Command:
    def __init__(self, words: Sequence[str], path: str) -> None:
        _check_runnable(words[0], path)
        # Without "--", the launcher would take some of the command's flags for abbreviations of its own.
        self._words = [_find_launcher(path), "--", *words]
        self._process: subprocess.Popen[bytes] | None = None
        self._early_signals: list[int] = []
        self.signalled_after_end = False

    @contextmanager
    def taking_signals(self) -> Iterator[None]:
        # A signal that is ignored, as under nohup, stays ignored for the command too.
        heeded = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
        previous = {number: signal.signal(number, self._pass_on) for number in heeded}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def run(self, environment: Mapping[str, str]) -> int:
        """Return the exit code as a shell would give it."""
        try:
            # Descriptors that we were given, as by `<(...)`, are the command's. Our own are not inheritable.
            self._process = subprocess.Popen(self._words, env=environment, close_fds=False)
        except OSError as error:
            raise CannotRun(f"{self._words[0]} did not start: {error.strerror}.", NOT_EXECUTABLE) from error
        for number in self._early_signals:
            self._process.send_signal(number)
        # A signal that lands on another thread would not end a plain wait, and so would not be passed on.
        while (code := self._process.poll()) is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
        return code if code >= 0 else 128 - code

    def _pass_on(self, number: int, _frame: object) -> None:
        if self._process is None:
            self._early_signals.append(number)
        elif self._process.returncode is not None:
            self.signalled_after_end = True
        elif not (number in _FROM_KEYBOARD and _terminal_reaches(self._process.pid)):
            self._process.send_signal(number)


def _terminal_reaches(pid: int) -> bool:
    """Ctrl-C goes to the whole foreground group, and a second one would cut an engine's clean shutdown short."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp() == os.getpgid(pid)
    except OSError:
        return False


def _check_runnable(program: str, path: str) -> None:
    if shutil.which(program, path=path):
        return
    if os.path.isfile(program) and program.endswith(".py"):
        raise CannotRun(f"{program} is not a command. Put `python` before it.", NOT_EXECUTABLE)
    if os.sep in program and os.path.exists(program):
        raise CannotRun(f"{program} is not an executable file.", NOT_EXECUTABLE)
    raise CannotRun(f"Command not found: {program}", NOT_FOUND)


def _find_launcher(path: str) -> str:
    found = shutil.which(LAUNCHER, path=os.pathsep.join([os.path.dirname(sys.executable), path]))
    if found is None:
        raise CannotRun(f"{LAUNCHER} is not beside {sys.executable} or on PATH. Install opentelemetry-instrumentation.")
    return found
