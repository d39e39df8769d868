"""Findings from an engine that really hangs, leaks or fails to start, recorded by `run`."""

import os
import signal
import sys
import time

import pytest

from e2e.recording.running import TIMEOUT, finish, run, start
from otel_llm_inference.report.errors import CannotReport
from otel_llm_inference.report.load import reading
from otel_llm_inference.report.output.page import charts
from otel_llm_inference.schema import metric
from support.launching import PROGRAMS
from support.recordings import metrics_alone
from unit.report.reporting import data, figures, missing, said

pytestmark = pytest.mark.engine
TOY = ["--out", "out", "--", sys.executable, str(PROGRAMS / "toy_engine.py")]
QUICK = {"OTEL_LLM_INFERENCE_STALL_SECONDS": "1"}
HANGS = """
import os, threading
def hang():
    Path("pid").write_text(str(os.getpid()))
    time.sleep(100)
stepper = threading.Thread(target=serve, kwargs={"in_step": at(3, hang)})
stepper.start()
stepper.join()
"""


def age_of_stall(folder):
    try:
        return reading.read([folder]).totals.sum(metric.STALL_AGE)
    except CannotReport:
        return 0


def test_an_engine_that_hangs_and_is_killed(tmp_path):
    with start(tmp_path, *TOY, HANGS, env=QUICK) as process:
        deadline = time.monotonic() + TIMEOUT
        while (age := age_of_stall(tmp_path / "out")) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.3)
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        finish(process)
    crash, stall, unfinished = data(tmp_path / "out")["findings"]
    assert stall["seconds"] >= age - 1e-6
    assert [each["name"] for each in (crash, stall, unfinished)] == ["crash", "stall", "failed-request"]
    assert not missing(stall["evidence"][0], "hang", "<string>:5")
    # Each points to the finding that caused it.
    (lasted,) = (each for each in figures(stall["summary"]) if each.endswith(" s"))
    assert not missing(crash["summary"], lasted)
    assert not missing(crash["advice"], "stall")
    assert not missing(unfinished["advice"], "crash")
    mark, crash = charts.build(reading.read([tmp_path / "out"]), [])["marks"]
    assert crash["kind"] == "crash"
    assert mark["end"] - mark["start"] == pytest.approx(stall["seconds"], abs=1e-5)


def test_an_engine_that_leaks(tmp_path):
    never_frees = (
        "engine._open()._hold = lambda id, device, host, hold=engine._open()._hold: device and hold(id, device, host)"
    )
    run(tmp_path, *TOY, f"{never_frees}\nserve()\ntime.sleep(7)", env=QUICK)
    (leak,) = data(tmp_path / "out")["findings"]
    assert (leak["name"], leak["severity"], leak["count"]) == ("leak", "error", 3)
    assert figures(leak["summary"]) == ["18", "3"]
    leak, no_spans = data(metrics_alone(tmp_path / "out"))["findings"]
    assert no_spans["name"] == "incomplete-data"
    assert leak["name"] == "leak"


def test_an_engine_that_fails_to_start(tmp_path):
    (tmp_path / "model.py").write_text("def warm_up(): raise MemoryError('no room')")  # `-c` has its words withheld
    run(tmp_path, *TOY, "with engine.warmup(): __import__('runpy').run_path('model.py')['warm_up']()")
    failed, exited = data(tmp_path / "out")["findings"]
    assert (failed["name"], failed["severity"], exited["name"]) == ("failed-startup", "error", "failed-command")
    assert not missing(said(failed), "MemoryError", "no room", "warm-up")
