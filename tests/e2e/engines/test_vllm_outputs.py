"""Rejected drafts, runaway answers and NaN logits on real vLLM, as the always-on history reports them."""

import json
import re

import pytest

from support.launching import PROGRAMS, Launch
from support.on_the_host import Shell, findings
from unit.report.reporting import missing, said

pytestmark = pytest.mark.engine
OURS = {"speculation", "runaway-output", "corrupted-output"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    with Launch(folder, ["python", PROGRAMS / "vllm_outputs.py"], "vllm", {"VLLM_COMPUTE_NANS_IN_LOGITS": 1}) as run:
        run.wait_for(lambda: "HEALTHY" in run.output, "the healthy part")
        run.shell = Shell(run.blackbox)
        run.wait_for(lambda: run.shell.kept() == 26, "the history")
        run.healthy, run.healthy_text = run.shell.json("report"), run.shell("report").said
        (folder / "go").touch()
        run.finish()
    run.found = findings(run.shell.json("report"))
    return run


def test_good_drafts_benchmarks_and_answers_that_are_only_cut_off_raise_nothing(run):
    lengths = run.result["lengths"]
    assert (lengths["benchmark"], lengths["minimum"], lengths["cut off"]) == ([492] * 2, [492] * 2, [30] * 2)
    assert not OURS & findings(run.healthy).keys()
    drafted, accepted, corrupted = json.loads(re.search(r"HEALTHY (.*)", run.output)[1])
    assert f"{accepted:,} of {drafted:,} drafted tokens accepted" in run.healthy_text
    assert corrupted == 0


def test_the_counts_equal_vllms_own(run):
    drafted, accepted, corrupted = run.result["counters"]
    requests, stretches = run.telemetry.spans("request"), run.telemetry.spans("speculation")
    for state, of_request, count in (
        ("drafted", "drafted_tokens", drafted),
        ("accepted", "accepted_draft_tokens", accepted),
    ):
        assert run.telemetry.total("speculation.tokens", {"draft.state": state}) == count > 0
        assert sum(each[f"request.{of_request}"] for each in requests) == count
        assert sum(each[f"speculation.{state}_tokens"] for each in stretches) == count
    assert run.telemetry.total("request.faulty_outputs", {"output.fault": "corrupted"}) == corrupted == 2


def test_the_drop_in_acceptance_is_placed(run):
    found = run.found["speculation"]
    step = int(re.search(r"at about step ([\d,]+)", found["summary"])[1].replace(",", ""))
    assert found["severity"] == "warning"
    assert abs(step - run.result["last_good_step"]) < 100
    assert not missing(found["advice"], "--speculative-config")
    last = run.telemetry.spans("request")[-1]
    why = run.shell("explain", last["request.id"]).said
    assert f"Of its {last['request.drafted_tokens']} drafted tokens, 0 were accepted" in why
    assert "Find what changed" in why


def test_runaway_answers_are_named_and_no_advice_asks_for_memory(run):
    found, lengths = run.found["runaway-output"], run.result["lengths"]["runaway"]
    assert (found["severity"], found["count"]) == ("warning", len(lengths))
    assert not missing(said(found), "512", f"{sum(lengths):,}")
    assert "runaway-output" in run.found["preemption"]["advice"]
    assert not any("memory" in each["advice"] for each in run.found.values())
    runaways = run.telemetry.spans("request", {"request.runaway": True})
    assert [each["gen_ai.usage.output_tokens"] for each in runaways] == lengths
    why = run.shell("explain", max(runaways, key=lambda each: each["request.preemptions"])["request.id"]).said
    assert "never stopped" in why
    assert "more memory" not in why


def test_the_first_step_with_nans_is_named_with_its_batch(run):
    (step, batch, corrupted), found = run.truth()["first_nans"], run.found["corrupted-output"]
    first = run.telemetry.spans("corrupted_output")[0]
    assert (first["step.number"], sorted(first["request.ids"]), first["corrupted.ids"]) == (
        step,
        sorted(batch),
        corrupted,
    )
    assert (found["severity"], found["count"]) == ("error", 2)
    assert not missing(said(found), f"{step:,}", *corrupted, "--dtype")
    assert f"NaNs in step {step:,}" in run.shell("explain", corrupted[0]).said
