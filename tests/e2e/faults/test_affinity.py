"""Where the reporter runs when the engine is pinned, by the kernel's word for each of its threads."""

import os

import pytest

from e2e.faults.toy import Toy

CPUS = os.sched_getaffinity(0)
FIRST, LAST = min(CPUS), max(CPUS)
pytestmark = [pytest.mark.engine, pytest.mark.skipif(FIRST == LAST, reason="needs two CPUs")]


def reporters_cpus(folder, engines, choice=None):
    prefix = "taskset", "--cpu-list", ",".join(map(str, engines))
    with Toy(folder, "serve(); pause('served')", {"OTEL_LLM_INFERENCE_REPORTER_CPUS": choice}, prefix) as run:
        run.wait_for(lambda: run.telemetry.spans("request"), "the reporter's first spans")
        [cpus] = {frozenset(os.sched_getaffinity(int(each))) for each in os.listdir(f"/proc/{run.reporter()}/task")}
        assert os.sched_getaffinity(run.process.pid) == engines
        run.release("served")
        return cpus, run.finish().warnings


def test_it_leaves_the_engines_core(tmp_path):
    cpus, log = reporters_cpus(tmp_path, {FIRST})
    assert (cpus & CPUS, log) == (CPUS - {FIRST}, [])


def test_an_engine_that_has_every_core_shares_them(tmp_path):
    assert reporters_cpus(tmp_path, CPUS) == (CPUS, [])


@pytest.mark.parametrize(("choice", "expected"), [("inherit", {FIRST}), (f"{FIRST},{LAST}-{LAST}", {FIRST, LAST})])
def test_the_setting_chooses(tmp_path, choice, expected):
    assert reporters_cpus(tmp_path, {FIRST}, choice) == (expected, [])


@pytest.mark.parametrize(
    ("choice", "stays", "words"), [("8191", True, "cannot run on the CPUs 8191"), ("3-1", False, "is not valid")]
)
def test_a_bad_choice_is_reported_once(tmp_path, choice, stays, words):
    cpus, [warning] = reporters_cpus(tmp_path, {FIRST}, choice)
    assert (FIRST in cpus, words in warning) == (stays, True)
