"""What an operator finds in the history of a small engine, with no collector and no sampler."""

import json
import os
import re
import signal
import stat
import time
from datetime import datetime

import pytest

from e2e.faults.toy import Toy
from support.on_the_host import NOT_SAMPLED, Shell, findings, ids, now

pytestmark = pytest.mark.engine
OVERLOADED = """
from collections import deque
from itertools import count
waiting, names = deque(), (f'r{number}' for number in count())
while not Path('end.go').exists():
    for name in next(names), next(names):
        engine.add_request(name, prompt_tokens=5)
        waiting.append(name)
    with engine.step(prefill={waiting[0]: 5}):
        time.sleep(0.02)
    engine.finish_request(waiting.popleft())
"""
# The reporter is a thread, so that it has the clock that is set here.
STEPS_THE_CLOCK = """
serve(['before'])
pause('step')
time.time_ns, time.time = lambda real=time.time_ns: real() + {0} * 10**9, lambda real=time.time: real() + {0}
serve(['after'])
pause('end')
"""


def toy(folder, code, **variables):
    ours = {f"OTEL_LLM_INFERENCE_{name.upper()}": value for name, value in variables.items()}
    run = Toy(folder, code, NOT_SAMPLED | ours, fault="down")
    run.shell = Shell(run.blackbox)
    return run


def wait_until_kept(run, requests):
    run.wait_for(lambda: run.shell.kept() >= requests, "the history")


def test_a_reporter_thread_keeps_every_request_and_then_an_idle_window_has_none(tmp_path):
    with toy(tmp_path, "import os; os.umask(0); serve(); pause('idle')", reporter="thread") as run:
        wait_until_kept(run, 3)
        since = now()
        whole, idle = run.shell.json("report", "--last", "1h"), run.shell.json("report", "--since", since)
        run.shell("save", "--since", since, "--out", "idle.sqlite")
    assert (ids(whole), whole["totals"]["steps"], whole["findings"]) == (["a", "b", "c"], 20, [])
    for each in idle, run.shell.json("report", "idle.sqlite"):
        assert (ids(each), each["totals"]["steps"], each["findings"]) == ([], 0, [])
        assert each["engines"] == whole["engines"]
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (run.shell.history, *run.shell.history.iterdir())]
    assert modes == [0o700, 0o600]


def test_a_request_that_is_traced_for_its_ttft_is_there_once(tmp_path):
    code = "serve(['slow'], at(1, lambda: time.sleep(1.1)))"
    run = Toy(tmp_path, code, NOT_SAMPLED | {"OTEL_LLM_INFERENCE_KEEP_SLOW_SECONDS": 3600}).finish()
    [kept] = Shell(run.blackbox).json("report")["requests"]
    assert kept["trace_id"] == run.telemetry.span("request").trace_id


def test_with_the_history_off_nothing_is_written_and_the_commands_say_so(tmp_path):
    run = Toy(tmp_path, "serve()", off := {"OTEL_LLM_INFERENCE_HISTORY_MEGABYTES": "0"}).finish()
    assert len(run.telemetry.spans("request")) == 3
    assert not (shell := Shell(run.blackbox, off)).history.exists()
    assert "OTEL_LLM_INFERENCE_HISTORY_MEGABYTES is 0" in shell("explain", "a", code=2).said


def test_a_replaced_reporter_goes_on_with_the_same_launch_and_the_report_says_so(tmp_path):
    with toy(tmp_path, "serve(['before']); pause('kill'); serve(['after']); pause('end')") as run:
        wait_until_kept(run, 1)
        os.kill(first := run.reporter(), signal.SIGKILL)
        run.release("kill")
        run.reporter(other_than=first)
        wait_until_kept(run, 2)
        since = now()
        whole, later = run.shell.json("report"), run.shell.json("report", "--since", since)
    assert (ids(whole), whole["totals"]["steps"], [*findings(whole)]) == (["after", "before"], 40, ["incomplete-data"])
    assert (later["findings"], later["engines"]) == ([], whole["engines"])
    assert [each["device_blocks"] for each in later["engines"]] == [4096]


def test_an_engine_that_hung_before_the_window_began_is_not_healthy(tmp_path):
    with toy(tmp_path, "serve(['x']); serve(in_step=at(7, lambda: pause('hang')))", stall_seconds=1) as run:
        run.wait_for(lambda: "stall: step 27" in run.output, "the stall")
        run.shell.catch_up()
        said = run.shell("report", "--since", now(), "--fail-on", "stall", code=1).said
        missing = run.shell("explain", "a", code=2).said
    assert "stuck in step 27" in said
    assert "Requests: a, b, c" in said
    assert "Healthy" not in said
    assert "otel-llm-inference top" in missing


def test_a_hang_that_is_too_short_for_a_stall_is_not_passed_over(tmp_path):
    with toy(tmp_path, "serve(['x']); serve(in_step=at(7, lambda: pause('hang')))", stall_seconds=3600) as run:
        run.reach("hang")
        wait_until_kept(run, 1)
        run.shell.catch_up()
        said = run.shell("report", "--since", now()).said
    assert "Healthy" not in said
    assert "3 running" in said
    assert "may be hung" in said


def test_a_queue_that_is_still_growing_is_told_and_throughput_is_of_the_window(tmp_path):
    with toy(tmp_path, OVERLOADED) as run:
        wait_until_kept(run, 100)
        since = time.time()
        run.shell.catch_up()
        report = json.loads((done := run.shell("report", "--json", "--since", now(since))).stdout)
    waiting, before = map(int, re.search(r"(\d+) waiting up from (\d+)", done.said.replace(",", "")).groups())
    assert waiting > before >= 100
    # Each arrived when half as many had been served, so long before the window.
    ends = [datetime.fromisoformat(each["start"]).timestamp() + each["seconds"] for each in report["requests"]]
    assert report["throughput"]["seconds"] < max(ends) - min(ends) + 1


@pytest.mark.parametrize(("step", "earlier"), [(3600, "before"), (-3600, "after")])
def test_a_step_of_the_wall_clock_loses_no_request_and_changes_no_length(tmp_path, step, earlier):
    began = time.monotonic()
    with toy(tmp_path, STEPS_THE_CLOCK.format(step), reporter="thread") as run:
        wait_until_kept(run, 1)
        run.release("step")
        wait_until_kept(run, 2)
        whole = run.shell.json("report")
        assert run.shell("explain", "before").stdout.startswith(b"before took")
        assert run.shell("explain", "after").stdout.startswith(b"after took")
    assert (ids(whole), whole["totals"]["steps"], whole["findings"]) == (["after", "before"], 40, [])
    assert whole["throughput"]["seconds"] < time.monotonic() - began
    assert ids(run.shell.json("report", "--since", "90m", "--until", now(time.time() + step / 2))) == [earlier]


def test_a_restart_that_failed_is_not_hidden_by_the_healthy_launch_before_it(tmp_path):
    run = Toy(tmp_path, "serve()").finish()
    Toy(tmp_path, "with engine.warmup(): raise MemoryError").finish(1, healthy=False)
    for window in [], ["--last", "1h"]:
        said = Shell(run.blackbox)("report", *window).said
        assert "failed to start" in said
        assert "[incomplete-data]" in said
        assert "Healthy" not in said
