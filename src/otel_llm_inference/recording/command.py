"""The user's command, run under `opentelemetry-instrument` as if we were not in between."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

LAUNCHER = "opentelemetry-instrument"
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_TAKEN = (*_PASSED_ON, signal.SIGCHLD)
# These are the exit codes that a shell would give.
NOT_EXECUTABLE = 126
NOT_FOUND = 127


class CannotRun(Exception):
    """An error that stops a run before its command starts. Its message tells the user what to change."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Command:
    """Signals are blocked and then taken one by one. So their senders are known, and no disposition is changed."""

    def __init__(self, words: Sequence[str], path: str) -> None:
        _check_runnable(words[0], path)
        # Without "--", the launcher would take some of the command's flags for abbreviations of its own.
        self._words = [_find_launcher(path), "--", *words]
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())

    @contextmanager
    def taking_signals(self) -> Iterator[None]:
        """Threads must start inside this block, so that they inherit its mask."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _TAKEN)
        try:
            yield
        finally:
            _take_pending()
            self._restore_mask()

    def run(self, environment: Mapping[str, str]) -> int:
        """Return the exit code as a shell would give it."""
        if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # else there is neither that signal nor an exit code
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        early = _take_pending()
        try:
            # Descriptors that we were given, as by `<(...)`, are the command's. Our own are not inheritable.
            process = subprocess.Popen(self._words, env=environment, close_fds=False, preexec_fn=self._restore_mask)
        except OSError as error:
            raise CannotRun(f"{self._words[0]} did not start: {error.strerror}.", NOT_EXECUTABLE) from error
        for each in early.intersection(_PASSED_ON):
            process.send_signal(each)
        while (code := process.poll()) is None:
            number, is_from_kernel = _next_signal()
            # Ctrl-C goes to the whole foreground group, and a second one would cut an engine's clean shutdown short.
            is_typed = number in _FROM_KEYBOARD and is_from_kernel
            if number != signal.SIGCHLD and not (is_typed and os.getpgid(process.pid) == os.getpgrp()):
                process.send_signal(number)
        _take_pending()  # those were meant for the command
        return code if code >= 0 else 128 - code

    def is_told_to_stop(self) -> bool:
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        stops = {*_FROM_KEYBOARD, signal.SIGTERM, *(() if is_under_nohup else (signal.SIGHUP,))}
        return not stops.isdisjoint(_take_pending())

    def _restore_mask(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)


def _next_signal() -> tuple[int, bool]:
    """And whether the kernel sent it, as it does for a terminal."""
    if sys.platform == "darwin":  # which does not say
        return signal.sigwait(_TAKEN), os.isatty(0)
    info = signal.sigwaitinfo(_TAKEN)
    return info.si_signo, info.si_code > 0


def _take_pending() -> set[int]:
    return {signal.sigwait([number]) for number in signal.sigpending().intersection(_TAKEN)}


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
