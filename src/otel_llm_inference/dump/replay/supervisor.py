"""Runs the child, and finds out how far it came if it dies or hangs."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from otel_llm_inference.dump.replay.player import Progress

START_SECONDS = 1800
_SHUTDOWN_SECONDS = 10


class Outcome(NamedTuple):
    """How far the child came, and how it ended."""

    progress: Progress
    ending: str | None  # how the child ended, if it did not get to say


def supervise(command: Sequence[str], job: object, environment: Mapping[str, str], step_seconds: float) -> Outcome:
    """The command gets the job on its standard input, and the descriptor for its reports as a last argument."""
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as reports, open(writing, "wb") as childs_end:
        child = subprocess.Popen(
            [*command, str(writing)],
            stdin=subprocess.PIPE,
            stdout=2,  # the engine's log stays out of the verdict
            env=environment,
            pass_fds=[childs_end.fileno()],
            start_new_session=True,
        )
        endings = signal.SIGTERM, signal.SIGHUP
        handlers = [signal.signal(each, lambda number, _: sys.exit(128 + number)) for each in endings]
        try:
            assert child.stdin is not None
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.write(json.dumps(job).encode())
            return _follow(child, reports.fileno(), step_seconds)
        finally:
            with suppress(ProcessLookupError, PermissionError):  # the engine's workers go with it
                os.killpg(child.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                child.wait(_SHUTDOWN_SECONDS)
            for each, handler in zip(endings, handlers, strict=True):
                signal.signal(each, handler)


def _follow(child: "subprocess.Popen[bytes]", reports: int, step_seconds: float) -> Outcome:
    progress, rest, heard = Progress(), b"", time.monotonic()
    while not progress.error and progress.stage != "done":
        code = child.poll()
        patience = max(START_SECONDS, step_seconds) if progress.stage == "starting" else step_seconds
        if select.select([reports], [], [], 0.05)[0]:
            *lines, rest = (rest + os.read(reports, 1 << 16)).split(b"\n")
            if lines:
                progress, heard = Progress(**json.loads(lines[-1])), time.monotonic()
        elif code is not None:
            how = (
                f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
            )
            return Outcome(progress, how)
        elif time.monotonic() - heard > patience:
            return Outcome(progress, f"hung for {patience:g} s")
    with suppress(subprocess.TimeoutExpired):
        child.wait(_SHUTDOWN_SECONDS)
    return Outcome(progress, None)
