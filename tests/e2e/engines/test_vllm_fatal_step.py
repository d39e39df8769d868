"""The worker, `blackbox` and `replay` agree on the step of a crash, or `replay` says why there are two."""

import json
import re
import signal

import pytest

from e2e.faults.toy import blackbox
from otel_llm_inference.dump.replay import plan
from support import dumps
from support.launching import PROGRAMS, Launch
from unit.report.reporting import data

pytestmark = pytest.mark.engine

# A separate core may get the three requests one by one, and so have a batch of two at the start.
RAISE, KILL = {"fatal_size": 2, "fatal_from": 10}, {"kill_at": 11}


@pytest.mark.parametrize(
    ("executor", "scheduling", "fault"),
    [
        pytest.param("uni", "async", KILL, id="killed with an output due"),
        pytest.param("mp", "async", RAISE, id="raised with the next step queued"),
        pytest.param("mp", "async", KILL, id="killed with the next step queued"),
        pytest.param("uni", "sync", KILL, id="killed with one step in flight"),
    ],
)
def test_both_commands_name_the_step_that_the_worker_failed_in(tmp_path, executor, scheduling, fault):
    options = json.dumps({"truth": str(tmp_path), "step_ms": 20} | fault)
    command = ["python", PROGRAMS / "vllm_fatal_step.py", executor, scheduling, options]
    variables = {dumps.ON: tmp_path / "dump", "VLLM_ENABLE_V1_MULTIPROCESSING": int(executor == "mp")}
    run = Launch(tmp_path, command, "vllm", variables).finish(1 if executor == "mp" else -signal.SIGKILL)
    # A worker that has raised may go on to the step after it.
    step = fault.get("kill_at") or list(map(len, run.truth()["batches"])).index(fault["fatal_size"], 9) + 1
    assert re.search(r"in step (\d+)", blackbox(run.blackbox).stdout)[1] == str(step)
    crash, top = run.telemetry.span("crash"), blackbox(run.blackbox).stdout.partition("Record:")[0]
    assert crash["request.ids"][0].startswith("2-")
    assert f"{crash['request.ids'][0]} was in step {step}, with penalties" in top
    assert ("FloatingPointError: no kernel for a batch of ... (raised at" in top) == (fault is RAISE)
    again = dumps.replay("vllm", tmp_path / "dump", "--set", f"additional_config={options}").stdout
    assert "Failure: came back." in again
    now = int(re.search(r"In step (\d+) the engine", again)[1])
    named = {now, plan.make(tmp_path / "dump").stretch.fatal_step}
    in_flight = re.search(r"Steps (\d+) and (\d+) were in flight", again)
    assert str(step) in in_flight.groups() if scheduling == "async" else in_flight is None
    # Whether a separate worker's last output gets out before it dies is a race, which the scheduler cannot see.
    assert named <= ({step - 1, step} if (executor, fault) == ("mp", KILL) else {step})


def test_a_device_fault_that_the_next_launch_raises_is_laid_to_both_steps_and_first_to_its_own(tmp_path):
    options = json.dumps({"truth": str(tmp_path), "step_ms": 20, "is_async": True, "device_fault_at": 10})
    command = ["otel-llm-inference", "run", "--out", "recording", "--"]
    command += ["python", PROGRAMS / "vllm_fatal_step.py", "uni", "async", options]
    variables = {dumps.ON: tmp_path / "dump", "VLLM_ENABLE_V1_MULTIPROCESSING": 0}
    run = Launch(tmp_path, command, "vllm", variables, launcher=False).finish(1, healthy=False)
    *_, faulty, raising = batches = run.truth()["batches"]
    assert (len(batches), len(faulty), len(raising)) == (11, 3, 2)

    def requests_after(pattern, text):
        return set(re.findall(r"\d-\w{8}", re.search(pattern, text)[1]))

    [crash] = [each for each in data(tmp_path / "recording")["findings"] if each["name"] == "crash"]
    assert "probably in step 10" in crash["summary"]
    box, again = (
        blackbox(run.blackbox).stdout,
        dumps.replay("vllm", tmp_path / "dump", "--set", f"additional_config={options}").stdout,
    )
    assert "Failure: came back. In step 10 " in again
    for text in "\n".join(crash["evidence"]), again:
        assert requests_after(r"Step 10 is the likeliest cause(.*)", text) == set(faulty)
        assert requests_after(r"Step 11 .*may (.*)", text) == set(raising)
    assert requests_after(r"Step 10 .*THE LIKELIEST CAUSE.*\n((?:  .*\n)+)", box) == set(faulty)
    assert requests_after(r"Step 11 .*A POSSIBLE CAUSE.*\n((?:  .*\n)+)", box) == set(raising)


def test_a_worker_killed_under_a_core_in_the_programs_own_process_is_a_crash(tmp_path):
    options = json.dumps({"truth": str(tmp_path), "step_ms": 20} | KILL)
    command = ["python", PROGRAMS / "vllm_fatal_step.py", "mp", "sync", options]
    run = Launch(tmp_path, command, "vllm", {"VLLM_ENABLE_V1_MULTIPROCESSING": 0}).finish(1)
    assert run.telemetry.span("crash")["step.number"] == KILL["kill_at"]
