"""The reporter as a process of its own. It ends when the last writer has gone."""

import math
import os
import signal
import sys
import threading
import time
from pathlib import Path

from otel_llm_inference import log, sdk_setup, settings
from otel_llm_inference.blackbox import salvage
from otel_llm_inference.exporter.follower import POLL_SECONDS, Follower
from otel_llm_inference.exporter.forensics import Forensics
from otel_llm_inference.exporter.pipeline import Pipeline
from otel_llm_inference.exporter.translator import Translator
from otel_llm_inference.journal.heartbeat import Heartbeat

# A supervisor signals all processes at once, and the engine needs a moment to write its last facts.
SIGNAL_GRACE_SECONDS = 8.0


def main(folder: str, heartbeat_fd: str) -> None:
    deadline = math.inf

    def stop_soon(*_: object) -> None:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + SIGNAL_GRACE_SECONDS)

    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, stop_soon)
    heartbeat = Heartbeat(int(heartbeat_fd))
    heartbeat.note(pid=os.getpid())
    launcher = heartbeat.read().launcher
    chosen = settings.read()
    log.set_level(chosen.log_level)
    sdk_setup.quieten_exporters()
    pipeline = Pipeline(launcher)
    translator = Translator(chosen, pipeline.spans, pipeline.metrics, Forensics(Path(folder), chosen))
    follower = Follower(Path(folder), translator, heartbeat)
    follower.poll()
    sweeper = threading.Thread(target=salvage.sweep, args=(chosen, Path(folder)), daemon=True)
    sweeper.start()
    while follower.writers and time.monotonic() < deadline:
        if launcher not in follower.writers and not heartbeat.read().launcher_sent:
            pipeline.flush()
            heartbeat.note(launcher_sent=1)
        time.sleep(POLL_SECONDS)
        follower.poll()
    if follower.writers:  # the engine goes on, and will start a successor
        pipeline.shut_down()
    else:
        follower.finish()
        pipeline.shut_down()
        sweeper.join(1)
        follower.remove_folder()
    sys.stdout.flush()
    os._exit(0)  # an exporter that is still retrying must not keep us
