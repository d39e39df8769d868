"""The reporter as a process of its own. It ends when the last writer has gone."""

import gc
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path

from otel_llm_inference import log, settings
from otel_llm_inference.journal.folder import Journals
from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.log import logger
from otel_llm_inference.reporter.upkeep import Upkeep

# A supervisor signals all processes at once, and the engine needs a moment to write its last events.
SIGNAL_GRACE_SECONDS = 8.0

_deadline = math.inf


def _stop_soon(*_: object) -> None:
    global _deadline
    _deadline = min(_deadline, time.monotonic() + SIGNAL_GRACE_SECONDS)


def main(folder: str, heartbeat_fd: str) -> None:
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, _stop_soon)
    heartbeat, journals = Heartbeat(int(heartbeat_fd)), Journals(Path(folder))
    heartbeat.note(pid=os.getpid())
    chosen = settings.read()
    log.set_level(chosen.log_level)
    log.backlog.takes_all = True
    _choose_cpus(chosen.reporter_cpus)
    journals.start_draining()
    _report(journals, heartbeat, Upkeep(journals.folder, heartbeat, on_replaced=lambda: os._exit(0)), chosen)
    log.backlog.flush()
    sys.stdout.flush()
    os._exit(0)  # an exporter that is still retrying must not keep us


def _report(journals: Journals, heartbeat: Heartbeat, upkeep: Upkeep, chosen: settings.Settings) -> None:
    # A burst can fill a ring in less time than these imports take, so they come after the draining has begun.
    from otel_llm_inference.blackbox import salvage
    from otel_llm_inference.launch import under_run
    from otel_llm_inference.otel_setup import sdk_setup
    from otel_llm_inference.reporter import last_exports
    from otel_llm_inference.reporter.follower import POLL_SECONDS, Follower
    from otel_llm_inference.reporter.otel.pipeline import BRIEF_SECONDS, Pipeline
    from otel_llm_inference.reporter.probes.forensics import Forensics
    from otel_llm_inference.reporter.signals.exporter import Exporter

    launcher = heartbeat.read().launcher
    sdk_setup.quieten_exporters()
    pipeline = Pipeline(launcher, chosen, journals.folder)
    exporter = Exporter(chosen, pipeline.spans, pipeline.metrics, Forensics(journals, chosen))
    follower = Follower(journals, exporter, heartbeat)
    gc.freeze()
    gc.set_threshold(50_000)  # the state has few cycles, and a backlog has many objects

    follower.poll()
    sweeper = threading.Thread(target=salvage.sweep, args=(chosen, journals.folder), daemon=True)
    sweeper.start()
    while journals.writers and time.monotonic() < _deadline:
        if launcher not in journals.writers and not heartbeat.read().launcher_sent:
            pipeline.flush()
            heartbeat.note(launcher_sent=1)
        time.sleep(POLL_SECONDS)
        follower.poll()
        heartbeat.note(unsent=pipeline.unsent)
    if journals.writers:  # the engine goes on, and will start a successor
        pipeline.spans.end_history(BRIEF_SECONDS, has_ended=False)
        pipeline.flush()
        pipeline.shut_down(BRIEF_SECONDS, has_ended=False)
    else:
        follower.finish()
        last_exports.send_the_rest(pipeline, heartbeat, lambda: _deadline)
        sweeper.join(1)
        upkeep.stop()
        under_run.withdraw(journals.folder)
        journals.remove_folder()


def _choose_cpus(choice: str) -> None:
    """Move off the cores that the engine is pinned to. Each thread has its own affinity, so this comes before any."""
    if choice == "inherit" or not hasattr(os, "sched_setaffinity"):
        return
    try:
        if choice == "auto":
            engines = os.sched_getaffinity(0)
            os.sched_setaffinity(0, range(settings.MAX_CPUS))  # the kernel cuts this down to the container's cpuset
            os.sched_setaffinity(0, os.sched_getaffinity(0) - engines or engines)
        else:
            os.sched_setaffinity(0, settings.cpu_list(choice))
    except OSError as error:
        if choice != "auto":
            logger.warning("The reporter cannot run on the CPUs %s, and shares the engine's: %s", choice, error)
