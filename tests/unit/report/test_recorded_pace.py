"""Replays of an engine that paused, was slowed, or drifted."""

import dataclasses
from itertools import pairwise

import pytest
from msgspec.structs import replace

from otel_llm_inference.report.analysis.tuning import effects
from otel_llm_inference.report.analysis.tuning.outcome import TPOT, Outcome
from otel_llm_inference.report.analysis.tuning.predictor import Predictor
from otel_llm_inference.report.load import reading
from otel_llm_inference.report.model import replayable
from otel_llm_inference.report.model.replayable import NotReplayable
from otel_llm_inference.tuning.inputs import Job, PaceChange, Slowdown
from otel_llm_inference.tuning.replay import replay
from unit.report.reporting import SAMPLES
from unit.report.test_tune import source
from unit.report.test_tune_safeguards import solved

JOBS = [Job(0, 100, 10), Job(9.9, 100, 200), Job(20, 100, 10)]


@pytest.fixture(scope="module")
def busy_host():
    """Only a part of what other programs cost this run of `scripts/demo` is in its slowdowns."""
    return replayable.of(reading.read([SAMPLES / "demo-on-busy-host"]))


def as_if_recorded(real, pace, slowdowns):
    slowed = replay(replace(real.scenario, pace=pace))
    times = zip(real.requests, real.scenario.jobs, slowed.first_token, slowed.end, strict=True)
    requests = [
        dataclasses.replace(request, time_to_first_token=first - job.arrival, seconds=end - job.arrival)
        for request, job, first, end in times
    ]
    return dataclasses.replace(real, requests=requests, slowdowns=slowdowns)


def with_cost(real, factor):
    cost = real.scenario.cost
    scaled = replace(cost, times=[each * factor for each in cost.times])
    return dataclasses.replace(real, scenario=replace(real.scenario, cost=scaled))


@pytest.mark.parametrize(
    ("pace", "lost"),
    [
        ([PaceChange(10, pause=0.75)], 0.75),
        ([PaceChange(10, 4), PaceChange(11, 1)], 0.75),
        ([PaceChange(5, pause=0.75)], 0),  # the engine was idle
    ],
)
def test_a_slowdown_delays_by_the_time_that_it_lost_while_a_job_ran(pace, lost):
    scenario = replace(source("healthy").scenario, jobs=JOBS)
    usual, slowed = replay(scenario), replay(replace(scenario, pace=pace))
    assert slowed.first_token == pytest.approx(usual.first_token)
    delays = [late - end for late, end in zip(slowed.end, usual.end, strict=True)]
    assert delays == pytest.approx([0, lost, 0], abs=0.04)  # a slowed step


@pytest.mark.parametrize("load", [0.25, 1, 2])
def test_under_any_load_a_slowdown_costs_the_same_job_the_same_time(load):
    pace = [PaceChange(10, 4), PaceChange(11, 1), PaceChange(11.5, pause=0.5)]
    scenario = replace(source("healthy").scenario, jobs=JOBS, pace=pace)
    met = replay(scenario).pace
    moved = replace(scenario, jobs=[replace(each, arrival=each.arrival / load) for each in JOBS])
    usual, slowed = (replay(replace(moved, pace=each)).end for each in ((), met))
    assert [late - end for late, end in zip(slowed, usual, strict=True)] == pytest.approx([0, 1.25, 0], abs=0.04)


def test_replays_keep_slowdowns_only_if_the_backtest_needs_them():
    real, pace = source("short-of-slots"), [PaceChange(10, 4), PaceChange(14, 1)]
    assert real.slowdowns
    assert not Predictor(real, 600).pace
    assert "unchanged run" in solved(as_if_recorded(real, pace, ())).no_prediction
    plan = solved(as_if_recorded(real, pace, [Slowdown(10, 14, 3)])).plan
    assert plan.changes["max_num_seqs"] > 8
    assert any("slowdowns" in each for each in plan.cautions())


@pytest.mark.parametrize("name", ["demo", "demo-on-busy-host"])
def test_more_load_does_not_let_requests_escape_the_slowdowns(name):
    """Both slots are full at any of these loads, so the engine runs the same steps."""
    predictor = Predictor(replayable.of(reading.read([SAMPLES / name])), 600)
    assert predictor.pace
    paces = [predictor.predict({}, load).percentile(TPOT, 95) for load in (0.5, 1, 2, 4, 8)]
    assert all(heavier > 0.98 * lighter for lighter, heavier in pairwise(paces))


@pytest.mark.parametrize(("start", "end", "factor"), [(1, 9, 4), (1, 5, 3), (2, 4, 4), (14, 20, 2)])
def test_more_slots_do_not_win_tpot_by_diluting_a_slowdown(start, end, factor):
    """What they would deliver is a run with 8 slots that is slowed at the same times."""
    real = replayable.of(reading.read([SAMPLES / "demo"]))
    pace = [PaceChange(start, factor), PaceChange(end, 1)]
    slowed = as_if_recorded(real, pace, [Slowdown(start, end, (end - start) * (1 - 1 / factor))])
    changed = replace(real.scenario, pace=pace, limits=replace(real.scenario.limits, slots=8))
    delivered = Outcome.replayed([(changed.jobs, replay(changed))]).percentile(TPOT, 95)
    pinned = {"max_num_seqs": 8, "max_num_batched_tokens": changed.limits.budget, "long_prefill_token_threshold": 0}
    plan = solved(slowed, pinned).plan
    assert plan.outcome.percentile(TPOT, 95) == pytest.approx(delivered, rel=0.2)
    gain, price = effects.described(plan).split("Price")
    assert ("TTFT p95" in gain, "TPOT" in gain, "TPOT p95" in price) == (True, False, True)
    assert solved(slowed, pinned, f"tpot.p95={0.8 * delivered:.4f}s").meets_objectives is False


def test_a_replay_has_the_slow_steps_that_the_cost_model_leaves_out():
    recorded = reading.read([SAMPLES / "demo"])
    busy = sum(seconds for activity, seconds in recorded.metered.engine_seconds.items() if activity != "idle")
    assert Predictor(replayable.of(recorded), 600).backtest.replays[0].busy == pytest.approx(busy, rel=0.02)


def test_a_drifting_host_is_replayed_at_the_pace_that_its_steps_had(busy_host):
    assert "unchanged run" in solved(dataclasses.replace(busy_host, steps=())).no_prediction
    plan = solved(busy_host).plan
    assert plan.changes == {"max_num_seqs": 8}
    assert plan.predictor.backtest.replays[0].busy == pytest.approx(26.1, rel=0.1)  # the sum of its `engine.time`
    assert any("drifted" in each for each in plan.cautions())


def test_capacity_is_that_of_the_slowed_engine(busy_host):
    """Its two slots were nearly always full while it was busy, and it served 24 requests in 26.1 s."""
    assert Predictor(busy_host, 600).capacity({}) == pytest.approx(24 / 26.1, rel=0.1)


@pytest.mark.parametrize("factor", [0.5, 3])
def test_a_wrong_cost_model_does_not_pass_for_drift(busy_host, factor):
    assert solved(with_cost(busy_host, factor)).plan is None


def test_a_failed_backtest_gives_no_capacity():
    with pytest.raises(NotReplayable, match="unchanged run"):
        Predictor(with_cost(source("overloaded"), 0.5), 600).capacity({})


def test_compiles_that_the_replay_has_are_not_blamed_for_its_error():
    real = source("short-of-slots")
    requests = [dataclasses.replace(each, parts={"decode": 9, "compile": 1}) for each in real.requests]
    compiled = dataclasses.replace(with_cost(real, 0.5), requests=requests, slowdowns=())
    assert "Compiles took 10%" in solved(compiled).no_prediction
    paused = dataclasses.replace(compiled, slowdowns=[Slowdown(10, 10.6, 0.59, is_pause=True)])
    why = solved(paused).no_prediction
    assert "Compiles" not in why
    assert float(why.split("decode steps took ")[1].split()[0]) == pytest.approx(2, rel=0.15)
