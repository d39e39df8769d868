"""Crashes and the black box, on a small engine."""

import os
import re
import signal
import stat

import pytest

from e2e.faults.toy import Toy, blackbox, records_in

pytestmark = pytest.mark.engine
PRELUDE = "import ctypes, os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"


def rows_of_last_step(text):
    return re.findall(r"^ +(\d+) +(\d+) +(\d+) +(\S+)$", text.rpartition("\nStep ")[2], re.MULTILINE)


@pytest.mark.parametrize(
    ("death", "code", "error"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        ("os.abort()", -signal.SIGABRT, "killed"),
        ("ctypes.string_at(0)", -signal.SIGSEGV, "killed"),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, "killed"),
    ],
)
def test_a_death_in_a_step(tmp_path, death, code, error):
    run = Toy(tmp_path, f"{PRELUDE}serve(in_step=at(9, lambda: {death}))").finish(code)
    crash = run.telemetry.span("crash")
    assert (crash["error.type"], crash["step.number"], crash["request.ids"]) == (error, 9, ["a", "b", "c"])
    assert [span["step.number"] for span in run.telemetry.spans("step")] == list(range(1, 10))
    assert run.telemetry.spans("step")[-1]["error.type"] == error
    assert [span.error is not None for span in run.telemetry.spans("request")] == [True] * 3
    assert run.telemetry.total("crashes") == 1
    text = blackbox(run.blackbox).stdout
    assert re.search(r"Step 9 .*: (DID NOT END|FAILED with ZeroDivisionError)", text)
    assert rows_of_last_step(text) == [("5", "8", "4", name) for name in "abc"]
    assert "blocks=4096, block_size=4" in text
    assert {stat.S_IMODE(path.stat().st_mode) for path in run.blackbox.rglob("*")} == {0o600, 0o700}


def test_an_error_that_the_engine_survives_is_no_crash(tmp_path):
    code = (
        "try: serve(['x'], at(2, lambda: 1 / 0))\nexcept ZeroDivisionError: engine.finish_request('x', reason='error')"
    )
    run = Toy(tmp_path, code).finish()
    assert not run.telemetry.spans("crash")
    run.wait_until_nothing_is_left()


def test_a_kill_while_idle_is_no_crash(tmp_path):
    run = Toy(tmp_path, f"{PRELUDE}serve(); os.kill(os.getpid(), 9)").finish(-signal.SIGKILL)
    assert not run.telemetry.spans("crash")
    run.wait_until_nothing_is_left()


def test_when_everything_is_killed_at_once_the_journals_stay_and_the_next_launch_makes_them_a_record(tmp_path):
    box = tmp_path / "box"
    variables = {"OTEL_LLM_INFERENCE_BLACKBOX_DIR": box, "OTEL_LLM_INFERENCE_JOURNAL_DIR": None}
    # The request `old` began long before the part of the journal that a record keeps.
    code = """
engine.add_request('old', prompt_tokens=77)
engine.set_blocks('old', device=range(20))
with engine.step(prefill={'old': 77}): pass
for number in range(9000):
    with engine.step(decode=['old']): number == 8999 and pause('step')
"""
    with Toy(tmp_path, code, variables) as run:
        run.journals = box
        run.reach("step")
        os.kill(run.reporter(), signal.SIGSTOP)
        os.kill(run.process.pid, signal.SIGKILL)
        os.kill(run.reporter(), signal.SIGKILL)
    assert rows_of_last_step(blackbox(box).stdout) == [("77", "9000", "20", "old")]
    with Toy(tmp_path, "pause('idle')", variables) as later:
        later.journals = box
        later.wait_for(lambda: list(box.glob("crash-*/incident.json")), "the record")
        later.release("idle")
        later.finish()
    [record] = records_in(box)
    assert sum(path.stat().st_size for path in record.iterdir()) < 500_000
    assert rows_of_last_step(blackbox(record).stdout) == [("77", "9000", "20", "old")]


def test_a_record_has_the_rows_of_old_requests_however_large_the_cache(tmp_path):
    """The blocks' ids would take more room than a record keeps."""
    code = """
engine.set_kv_cache(blocks=250_000, block_size=4, block_bytes=1)
engine.add_request('old', prompt_tokens=77)
engine.set_blocks('old', device=range(250_000))
with engine.step(prefill={'old': 77}): pass
for number in range(9000):
    with engine.step(decode=['old']): number == 8999 and os.kill(os.getpid(), 9)
"""
    run = Toy(tmp_path, PRELUDE + code).finish(-signal.SIGKILL)
    assert rows_of_last_step(blackbox(run.blackbox).stdout) == [("77", "9000", "250000", "old")]
