"""The reporter as a process of its own. It ends when the last writer has gone."""

import math
import os
import signal
import sys
import time
from pathlib import Path

from otel_llm_inference import log, settings
from otel_llm_inference.reporter.follower import POLL_SECONDS, Follower
from otel_llm_inference.reporter.pipeline import Pipeline, quieten_exporters
from otel_llm_inference.reporter.translator import Translator

# A supervisor signals all processes at once, and the engine needs a moment to write its last facts.
SIGNAL_GRACE_SECONDS = 8.0


def main(folder: str, launcher_pid: str, sent_fd: str) -> None:
    deadline = math.inf

    def stop_soon(*_: object) -> None:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + SIGNAL_GRACE_SECONDS)

    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, stop_soon)
    chosen = settings.read()
    log.set_level(chosen.log_level)
    quieten_exporters()
    pipeline = Pipeline(int(launcher_pid))
    follower = Follower(Path(folder), Translator(chosen, pipeline.spans, pipeline.metrics))
    launcher_waits = True
    follower.poll()
    while follower.writers and time.monotonic() < deadline:
        if launcher_waits and int(launcher_pid) not in follower.writers:
            pipeline.flush()
            os.close(int(sent_fd))
            launcher_waits = False
        time.sleep(POLL_SECONDS)
        follower.poll()
    follower.finish()
    pipeline.shut_down()
    follower.remove_folder()
    sys.stdout.flush()
    os._exit(0)  # an exporter that is still retrying must not keep us
