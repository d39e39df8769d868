"""The reporter's last work, once every process of the launch has gone."""

import math
import os
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.launch import under_run
from otel_llm_inference.log import backlog, logger
from otel_llm_inference.otel_setup import sdk_setup
from otel_llm_inference.reporter.otel.pipeline import BRIEF_SECONDS, PATIENCE_SECONDS, Pipeline

MAX_MINUTES = 5
_STDOUT, _STDERR = 1, 2


def send_the_rest(pipeline: Pipeline, heartbeat: Heartbeat, told_to_end_by: Callable[[], float]) -> None:
    limit = math.inf  # `run` shows the wait, and its user can end it
    if not under_run.is_on():
        limit = time.monotonic() + 60 * MAX_MINUTES
        threading.Timer(sdk_setup.EXIT_SECONDS, _go_to_background, [pipeline]).start()

    def may_go_on() -> bool:
        heartbeat.note(unsent=pipeline.unsent)
        return time.monotonic() < min(limit, told_to_end_by()) and not under_run.has_left()

    pipeline.end_store(may_go_on)
    has_sent_all = pipeline.drain(may_go_on)
    if not under_run.has_left():
        collector_works = has_sent_all or time.monotonic() >= limit
        is_hurried = told_to_end_by() < math.inf or not collector_works
        pipeline.shut_down(BRIEF_SECONDS if is_hurried else PATIENCE_SECONDS, has_ended=True)


def _go_to_background(pipeline: Pipeline) -> None:
    """Whoever reads the engine's output through a pipe would wait for us too."""
    if unsent := pipeline.unsent:
        message = "%d spans are not sent yet. The reporter goes on for up to %d minutes, while exports succeed."
        logger.info(message, unsent, MAX_MINUTES)
    backlog.flush()
    exports_to_stdout = "console" in sdk_setup.exporter_names("traces") + sdk_setup.exporter_names("metrics")
    for fd in (_STDERR,) if exports_to_stdout else (_STDOUT, _STDERR):
        with suppress(OSError):
            if stat.S_ISFIFO(mode := os.fstat(fd).st_mode) or stat.S_ISSOCK(mode):
                os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
