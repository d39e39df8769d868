"""Drafts and runaway answers on the real SGLang's scheduler. The drafter and the verifying pass are stand-ins."""

import pytest

from support import sglang_runs
from support.launching import PROGRAMS, Launch
from support.on_the_host import Shell, findings

pytestmark = pytest.mark.engine


def served(folder, *arguments):
    command = ["python", PROGRAMS / "sglang_outputs.py", *arguments]
    run = Launch(folder, command, "sglang", sglang_runs.variables("drafts", "paced")).finish()
    return run, findings(Shell(run.blackbox).json("report"))


def test_the_counts_are_those_that_callers_were_told_and_both_faults_are_found(tmp_path):
    run, found = served(tmp_path, "faults")
    for id, told in run.result.items():
        ours = run.telemetry.span("request", {"request.id": id})
        assert ours["request.drafted_tokens"] == told["spec_num_proposed_drafts"]
        assert ours["request.accepted_draft_tokens"] == told["spec_num_correct_drafts"]
    for state, name in ("drafted", "spec_num_proposed_drafts"), ("accepted", "spec_num_correct_drafts"):
        total = sum(each[name] for each in run.result.values())
        assert run.telemetry.total("speculation.tokens", {"draft.state": state}) == total
    assert "acceptance fell" in found["speculation"]["summary"]
    assert "--speculative-algorithm" in found["speculation"]["advice"]
    assert (found["runaway-output"]["severity"], found["runaway-output"]["count"]) == ("warning", 8)


def test_a_healthy_run_raises_neither(tmp_path):
    run, found = served(tmp_path)
    assert run.result["benchmark-0"]["completion_tokens"] >= 490
    assert not {"speculation", "runaway-output"} & found.keys()
