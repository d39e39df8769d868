"""Starts the real command in a clean environment."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from otel_llm_inference.launch.under_run import RECORDING_VARIABLE

COMMAND = str(Path(sys.executable).with_name("otel-llm-inference"))
TIMEOUT = 60
# Put before a command, this hides the recording from its reporter, as a container would.
THROUGH_THE_RECEIVER = ["env", f"{RECORDING_VARIABLE}=1048576:/no/such/folder"]


def python(code: str) -> list[str]:
    return ["--", sys.executable, "-c", code]


def shell(code: str) -> list[str]:
    return ["--", "sh", "-c", code]


@contextmanager
def start(folder: Path, *arguments: str, env=None, prepare=None, stdin=subprocess.DEVNULL, prefix=()):
    """The run has a session of its own, and our virtual environment is not on its PATH."""

    def before_exec():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # ignored under nohup
        if prepare:
            prepare()

    with subprocess.Popen(
        [*prefix, COMMAND, "run", *arguments],
        cwd=folder,
        env={"PATH": os.defpath, "TMPDIR": str(folder), **(env or {})},
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=before_exec,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def finish(process: subprocess.Popen) -> subprocess.CompletedProcess:
    out, err = process.communicate(timeout=TIMEOUT)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(folder: Path, *arguments: str, **options) -> subprocess.CompletedProcess:
    with start(folder, *arguments, **options) as process:
        return finish(process)
