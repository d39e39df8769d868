"""Advice that would harm, and verdicts that the recording contradicts, are not given."""

import dataclasses

import pytest
from msgspec.structs import replace

from otel_llm_inference.report.analysis import objectives
from otel_llm_inference.report.analysis.tuning import tuner
from otel_llm_inference.report.analysis.tuning.outcome import TTFT
from otel_llm_inference.report.analysis.tuning.predictor import Predictor
from unit.report.reporting import data
from unit.report.test_tune import TUNING, answer, source, tune

pytestmark = pytest.mark.slow


def solved(recording, changes=(), *slo, **question):
    wanted = [*map(objectives.parse, slo)]
    return tuner.solve(Predictor(recording, 600), tuner.Question(dict(changes), objectives=wanted, **question))


def test_tpot_is_not_won_by_a_queue_that_grows_without_end():
    found = answer("short-of-slots", "--slo", "tpot.p95=12ms", "--set", "long_prefill_token_threshold=0")
    assert found["predicted"]["throughput"]["requests_per_second"] > 0.95 * 4.59  # as was recorded
    assert not any("arrive faster" in each for each in found["cautions"])


def test_objectives_that_nothing_meets_give_no_flags():
    found = answer("healthy", "--slo", "tpot.p95=1ms")
    assert (found["meets_objectives"], found["flags"], bool(found["closest"])) == (False, "", True)


def test_an_overload_gets_the_reports_plan():
    found, advised = answer("overloaded"), data(TUNING / "overloaded")["findings"][0]
    assert (found["settings"], found["replicas"]) == tuple(map(advised["prediction"].get, ("settings", "replicas")))
    assert tune("overloaded").stdout.startswith(advised["summary"][:40])


def test_an_overload_gets_replicas_although_the_best_settings_capacity_is_unknown(monkeypatch):
    capacity = Predictor.capacity
    monkeypatch.setattr(Predictor, "capacity", lambda self, changes: None if changes else capacity(self, changes))
    assert solved(source("overloaded")).plan.replicas > 28 / 6.2  # the rates that were sent and served


def test_an_objective_that_the_run_missed_is_not_met_with_no_change():
    found = answer("synchronous", "--slo", "ttft.p99=100ms")
    replayed, recorded = (found[each]["latency"][TTFT.name]["p99"] for each in ("backtest", "recorded"))
    assert replayed < 0.1 < recorded
    assert found["settings"] or not found["meets_objectives"]


def test_a_tail_that_the_replay_lacks_gives_no_prediction():
    real = source("healthy")
    late = [dataclasses.replace(each, time_to_first_token=1) for each in real.requests[-3:]]
    found = solved(dataclasses.replace(real, requests=real.requests[:-3] + late), (), "ttft.p99=500ms")
    assert (found.plan, "TTFT p99" in found.no_prediction) == (None, True)


def test_an_objective_for_tpot_does_not_excuse_a_queue():
    found = data(TUNING / "short-of-slots", "--slo", "tpot.p95=35ms")["findings"]
    assert [each["name"] for each in found if each["severity"] == "warning"] == ["queueing"]


def test_flags_are_written_as_the_engine_takes_them():
    found = answer("healthy", "--set", "enable_chunked_prefill=0,max_num_batched_tokens=16K")
    assert found["flags"] == "--no-enable-chunked-prefill --max-num-batched-tokens 16384"
    assert answer("healthy", "--set", "max_num_batched_tokens=8k")["settings"] == {"max_num_batched_tokens": 8000}


def test_an_engine_with_graphs_for_prefills_is_predicted():
    real = source("healthy")
    scenario = replace(real.scenario, limits=replace(real.scenario.limits, prefill_graphs=[]))  # a list, as for SGLang
    assert solved(dataclasses.replace(real, scenario=scenario), load=1.5).plan


def test_without_prompts_likeness_what_depends_on_it_is_refused_or_said():
    real = source("chats")
    blind = dataclasses.replace(real, knows_sharing=False)
    smaller, larger = ({"num_gpu_blocks_override": each} for each in (1500, 4000))
    assert ("begin alike" in solved(blind, smaller).no_prediction, solved(real, smaller).no_prediction) == (True, None)
    for changes, more in (larger, {}), ({}, {"replicas": 2}), ({}, {"load": 1.2}):
        said = ["begin alike" in "".join(solved(each, changes, **more).plan.cautions()) for each in (blind, real)]
        assert said == [True, False]
