"""How the reporter gets a stuck process's stacks, through a file beside its journal.

A thread of that process answers if it can get the GIL. Only if it cannot is a signal used: faulthandler
needs no GIL, but is safe only while no Python thread runs. The signal goes to that thread of ours alone, since it
would end a system call of any other with EINTR.
"""

import faulthandler
import os
import re
import signal
import threading
from contextlib import suppress
from pathlib import Path

SIGNAL = getattr(signal, "SIGRTMIN", -9) + 9  # 0 where there are no real-time signals


def path_beside(journal: Path) -> Path:
    return journal.with_suffix(".stacks")


def catches_signal(pid: int) -> bool:
    """Sent to a process that does not catch it, the signal would kill."""
    with suppress(OSError):
        if SIGNAL and (mask := re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())):
            return bool(int(mask[1], 16) >> (SIGNAL - 1) & 1)
    return False


def count_sleeps(pid: int, thread: int) -> int:
    """A thread that waits for the GIL wakes every 5 ms to ask for it. A stopped, frozen or starved one does not."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/task/{thread}/status").read_text()
        if found := re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE):
            return int(found[1])
    return 0


def signal_thread(pid: int, thread: int) -> None:
    import ctypes

    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):  # glibc has it from 2.30
        tgkill(pid, thread, SIGNAL)


class StackWriter:
    def __init__(self, journal: Path) -> None:
        self._fd = os.open(path_beside(journal), os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        self.takes_signal = bool(SIGNAL) and not catches_signal(os.getpid())
        if self.takes_signal:
            faulthandler.register(SIGNAL, self._fd)

    def take_signal_here(self) -> int:
        """Return this thread's id, or 0 if the signal is not ours."""
        if not self.takes_signal:
            return 0
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGNAL])
        return threading.get_native_id()

    def write(self) -> None:
        faulthandler.dump_traceback(self._fd)

    def close(self) -> None:
        if self._fd < 0:
            return
        if self.takes_signal:
            faulthandler.unregister(SIGNAL)
        os.close(self._fd)
        self._fd = -1
