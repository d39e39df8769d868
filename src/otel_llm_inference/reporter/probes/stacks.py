"""The stacks of a stuck process, as text. No signal is sent and no thread is stopped."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from otel_llm_inference import text

MAX_FRAMES = 14
MAX_BYTES = 1 << 18
OUTSIDE_SECONDS = 3.0
_THREAD = re.compile(r"^(?:Current t|T)hread 0x\w+.*:$", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_OUR_THREADS = re.compile(r"otel_llm_inference/(launch/|reporter/|journal/|log_backlog)|opentelemetry/sdk/")


class _Frame(msgspec.Struct):
    """Its fields have py-spy's names, as have those of `_Thread`."""

    filename: str
    line: int
    name: str

    def __post_init__(self) -> None:
        self.name = self.name.rpartition(".")[2]  # py-spy may put the class first, and faulthandler never does


class _Thread(msgspec.Struct):
    """One thread's stack."""

    frames: list[_Frame]  # the innermost first
    owns_gil: bool = False


def from_dump(path: Path) -> str:
    """What the process itself wrote with faulthandler."""
    dump = ""
    with suppress(OSError), path.open(errors="replace") as file:
        dump = file.read(MAX_BYTES)
    threads = [
        _Thread([_Frame(file, int(line), name) for file, line, name in _FRAME.findall(each)])
        for each in _THREAD.split(dump)[1:]
    ]
    return _in_words(reversed(threads))  # the main thread is listed last


def from_outside(pid: int) -> str:
    """What py-spy reads in the memory of a process that cannot answer, or why it could not."""
    if not _may_read(pid):
        return " no stacks: reading them from outside needs CAP_SYS_PTRACE, or kernel.yama.ptrace_scope=0"
    folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if not (program := shutil.which("py-spy", path=folders)):
        return " no stacks: reading them from outside needs py-spy, which is not installed"
    # Without --nonblocking it would stop the process, which can end a system call with EINTR.
    command = [program, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=OUTSIDE_SECONDS)
        if done.returncode == 0:
            threads = msgspec.json.decode(done.stdout, type=list[_Thread])
            return _in_words(sorted(threads, key=lambda thread: not thread.owns_gil))
        problem = done.stderr.decode(errors="replace").strip().partition("\n")[0][:200]
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        problem = str(error)
    return f" no stacks: py-spy could not read them: {problem}"


def _may_read(pid: int) -> bool:
    """The kernel asks the same of whoever opens this file as of py-spy."""
    try:
        with suppress(FileNotFoundError), open(f"/proc/{pid}/mem", "rb"):
            pass
    except PermissionError:
        return False
    return True


def is_stopped(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"T", b"t")
    return False


def _in_words(threads: Iterable[_Thread]) -> str:
    """Our own threads and frames are left out, and each thread's innermost frame comes last."""
    lines, number = [], 0
    for thread in threads:
        frames = [each for each in thread.frames if not _starts_thread(each)]
        # A thread is ours by where it began: the engine's own thread can be stuck inside the SDK.
        theirs = [each for each in frames if "otel_llm_inference/" not in each.filename][:MAX_FRAMES]
        if theirs and not _OUR_THREADS.search(frames[-1].filename):
            lines.append(f" Thread {number}{', which holds the GIL' if thread.owns_gil else ''}")
            lines += [
                f'  File "{text.shorten_paths(each.filename)}", line {each.line} in {each.name}'
                for each in reversed(theirs)
            ]
            number += 1
    return "\n".join(lines) or " no stacks: none of its threads runs Python"


def _starts_thread(frame: _Frame) -> bool:
    return frame.filename.endswith("/threading.py") and frame.name.startswith(("_bootstrap", "run"))
