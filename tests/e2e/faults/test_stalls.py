"""Stalls, on a small engine."""

import os
import re
import signal
from pathlib import Path

import pytest

from e2e.faults.toy import Toy, blackbox

pytestmark = pytest.mark.engine
QUICK = {"OTEL_LLM_INFERENCE_STALL_SECONDS": 1}
KEEPS_THE_GIL = """
import ctypes
def native_call():
    ctypes.PyDLL(None).system(b'until [ -e hang.go ]; do sleep 0.05; done')
serve(in_step=at(7, native_call))
"""


def stall_in(run):
    [stall] = run.wait_for(lambda: run.telemetry.spans("stall"), "a stall")
    run.wait_for(lambda: run.telemetry.total("stall.age") > 1, "its age")
    run.release("hang")
    run.finish()
    return stall


@pytest.mark.parametrize(
    ("code", "frame"), [("serve(in_step=at(7, lambda: pause('hang')))", "in pause"), (KEEPS_THE_GIL, "in native_call")]
)
def test_a_step_that_hangs_is_reported_while_it_does_and_again_when_it_ends(tmp_path, code, frame):
    with Toy(tmp_path, code, QUICK) as run:
        stall = stall_in(run)
    assert (stall["stall.kind"], stall["step.number"], stall["request.ids"]) == ("step", 7, ["a", "b", "c"])
    assert (stall["request.prompt_tokens"], stall["request.generated_tokens"]) == ([5] * 3, [6] * 3)
    assert (stall["request.device_blocks"], stall["step.ranks_not_returned"]) == ([3] * 3, [0])
    assert frame in stall["code.stacktrace"]
    assert ("which holds the GIL" in stall["code.stacktrace"]) == (code is KEEPS_THE_GIL)
    assert run.telemetry.span("stall", {"stall.recovered": True}).seconds > stall.seconds
    assert (run.telemetry.total("stalls"), run.telemetry.total("stall.age")) == (1, 0)
    assert ["stall: step 7" in run.log[-2], "the stall is over" in run.log[-1]] == [True, True]
    assert frame in blackbox(stall["blackbox.path"]).stdout


def test_taking_the_stacks_does_not_end_a_native_call(tmp_path):
    code = "import ctypes\ndef native_call(): assert ctypes.PyDLL(None).usleep(5_000_000) == 0\n"
    run = Toy(tmp_path, code + "serve(in_step=at(7, native_call))", QUICK).finish()
    stacks = run.telemetry.span("stall", {"stall.recovered": False})["code.stacktrace"]
    assert ("which holds the GIL" in stacks, "in native_call" in stacks) == (True, True)


def test_a_stopped_process_is_sent_no_signal(tmp_path):
    code = "import os, signal\nserve(in_step=at(7, lambda: os.kill(os.getpid(), signal.SIGSTOP)))"
    with Toy(tmp_path, code, QUICK) as run:
        [stall] = run.wait_for(lambda: run.telemetry.spans("stall"), "a stall")
        threads = Path(f"/proc/{run.process.pid}/task").glob("*/status")
        pending = {int(re.search(r"SigPnd:\s*(\w+)", each.read_text())[1], 16) for each in threads}
        run.process.send_signal(signal.SIGCONT)
        run.finish()
    assert pending == {0}
    assert "which is stopped" in stall["code.stacktrace"]
    assert "in serve" in stall["code.stacktrace"]


def test_native_calls_that_return_while_the_stacks_are_read_do_no_harm(tmp_path):
    """Every signal that can be caught is left to kill, so the engine lives only if it is sent none."""
    code = """
import ctypes, os, signal
for number in range(signal.SIGRTMIN, signal.SIGRTMAX): signal.signal(number, signal.SIG_DFL)
def descend(depth): return descend(depth - 1) if depth else ctypes.PyDLL(None).usleep(1_400_000)
def hang():
    while not Path('hang.go').exists(): assert descend(80) == 0
serve(in_step=at(7, hang))
"""
    with Toy(tmp_path, code, QUICK) as run:
        assert "Process" in stall_in(run)["code.stacktrace"]


def test_without_the_right_to_read_a_process_the_stall_says_what_is_needed(tmp_path):
    undumpable = "import ctypes; ctypes.CDLL(None).prctl(4, 0)\n"
    no_ptrace = ["setpriv", "--bounding-set", "-sys_ptrace"] if os.geteuid() == 0 else []
    with Toy(tmp_path, undumpable + KEEPS_THE_GIL, QUICK, no_ptrace) as run:
        assert "needs CAP_SYS_PTRACE" in stall_in(run)["code.stacktrace"]


def test_a_starved_request_has_blocks_needed_against_blocks_free(tmp_path):
    code = "engine.add_request('huge', prompt_tokens=20_000); pause('hang'); engine.finish_request('huge')"
    with Toy(tmp_path, code, QUICK) as run:
        stall = stall_in(run)
    assert (stall["stall.kind"], stall["request.id"]) == ("starved", "huge")
    assert (stall["stall.blocks_needed"], stall["stall.blocks_free"]) == (5000, 4096)


def test_idling_and_a_long_warm_up_are_no_stalls(tmp_path):
    code = "serve(); time.sleep(1.6); engine.add_request('x', prompt_tokens=1)\nwith engine.warmup(): time.sleep(1.6)"
    run = Toy(tmp_path, code, QUICK).finish()
    assert run.telemetry.total("stalls") == run.telemetry.total("crashes") == 0
    run.wait_until_nothing_is_left()
