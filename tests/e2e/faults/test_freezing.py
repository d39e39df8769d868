"""The engine and its reporter are stopped together, as `docker pause` stops them."""

import os
import signal
import time

import pytest

from e2e.faults.toy import Toy

pytestmark = pytest.mark.engine


def test_a_freeze_is_no_stall_and_a_hang_after_it_is(tmp_path):
    code = "serve(in_step=at(7, lambda: pause('hang')))"
    with Toy(tmp_path, "pause('start')\n" + code, {"OTEL_LLM_INFERENCE_STALL_SECONDS": 3}) as run:
        run.wait_for(lambda: run.telemetry.exports, "the reporter's first export")
        run.release("start")
        run.reach("hang")
        processes = run.reporter(), run.process.pid
        for pid in processes:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(4)
        for pid in processes:
            os.kill(pid, signal.SIGCONT)
        [stall] = run.wait_for(lambda: run.telemetry.spans("stall"), "a stall")
        run.release("hang")
        run.finish()
    # The span covers the 3 s of the hang and the freeze, of which one poll's length is not known to be frozen.
    assert stall.seconds > 3 + 4 - 0.5
