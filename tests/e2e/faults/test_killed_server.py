"""One process of `vllm serve` is killed, and the other has to tell."""

import os
import signal
import time
from contextlib import suppress

import pytest

from support.launching import wait_until
from support.vllm_server import Server

pytestmark = pytest.mark.engine


def ask(run, tokens):
    return run.post("asked", {"prompt": "w7", "max_tokens": tokens, "ignore_eos": True, "stream": True})


def test_what_the_core_finished_and_a_killed_server_never_handed_on_has_failed(tmp_path):
    with Server(tmp_path, {"step_ms": 50}) as run:
        with ask(run, 20) as stream:
            stream.readline()
            run.process.send_signal(signal.SIGSTOP)
            wait_until(lambda: run.telemetry.samples("step.duration") == 20, "the core to finish")
            run.process.kill()
        wait_until(lambda: run.telemetry.spans("crash"), "the crash", 60)
        os.kill(run.core, signal.SIGTERM)
        run.finish(-signal.SIGKILL)
    assert run.telemetry.span("crash")["process.pid"] == run.process.pid
    assert run.telemetry.span("request")["error.type"] == "unfinished"


def test_an_idle_core_that_is_killed_is_a_crash_and_the_errors_after_it_are_counted(tmp_path):
    with Server(tmp_path, {"step_ms": 50}) as run:
        ask(run, 2).read()
        time.sleep(0.5)
        os.kill(run.core, signal.SIGKILL)
        run.wait_for(lambda: "EngineDeadError" in run.output, "the server to notice")
        statuses = []
        with suppress(OSError):  # the server may have closed its port already
            statuses.append(str(ask(run, 2).status))
        run.finish()
    crash = run.telemetry.span("crash")
    assert (crash["process.pid"], crash["error.type"]) == (run.core, "killed")
    assert [span["error.type"] for span in run.telemetry.spans("request") if span.error] == statuses
