"""`tune` on recordings of real vLLM."""

import dataclasses
import json
import random

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from otel_llm_inference.cli import main
from otel_llm_inference.report.analysis.tuning import predictor, tuner, workload
from otel_llm_inference.report.load import reading
from otel_llm_inference.report.model import replayable
from otel_llm_inference.tuning.inputs import Job
from unit.report.reporting import RECORDING, SAMPLES, data, missing, section, words

pytestmark = pytest.mark.slow
TUNING = SAMPLES / "tuning"
SLO = "--slo", "ttft.p95=600ms,tpot.p95=35ms"
TTFT, TPOT = "time_to_first_token", "time_per_output_token"


def tune(name, *arguments):
    return CliRunner().invoke(main, ["tune", str(TUNING / name), *map(str, arguments)], catch_exceptions=False)


def answer(name, *arguments):
    result = tune(name, "--json", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def p95(figures, kind):
    return figures["latency"][kind]["p95"]


def pinned(settings):
    return [f"--set={name}={value}" for name, value in settings.items()]


def source(name):
    return replayable.of(reading.read([TUNING / name]))


def test_the_recorded_figures_are_the_reports():
    found, report = answer("short-of-slots", "--set", "max_num_seqs=16"), data(TUNING / "short-of-slots")
    for kind in TTFT, TPOT, "duration":
        assert found["recorded"]["latency"][kind] == pytest.approx(report["latency"][kind])
        error = p95(found["backtest"], kind) / p95(report, kind) - 1
        assert found["backtest"]["errors"][kind]["p95"] == pytest.approx(error)
    assert found["predicted"]["latency"].keys() == report["latency"].keys()
    assert found["predicted"]["throughput"] == pytest.approx(report["throughput"], rel=0.05)


def test_it_finds_the_least_change_that_meets_the_objectives():
    found = answer("short-of-slots", *SLO)
    assert (found["meets_objectives"], found["replicas"], [*found["settings"]]) == (True, 1, ["max_num_seqs"])
    assert p95(found["predicted"], TTFT) <= 0.9 * 0.6 < p95(found["recorded"], TTFT)
    assert found["settings"]["max_num_seqs"] == 12  # the next value after the recorded 8
    assert section(tune("short-of-slots", *SLO).stdout, "Flags") == found["flags"] == "--max-num-seqs 12"


def test_the_objectives_stop_being_met_at_the_headroom():
    found = answer("short-of-slots", *SLO)
    below, above = (
        answer("short-of-slots", *pinned(found["settings"]), "--load", found["headroom"] * each) for each in (1, 1.05)
    )
    assert p95(below["predicted"], TTFT) <= 0.6 < p95(above["predicted"], TTFT)


def test_it_looks_past_budgets_that_are_worse():
    found = answer("long-prompts", "--slo", "ttft.p95=1.6s,tpot.p95=26ms")
    between = answer("long-prompts", "--set", "max_num_batched_tokens=2048")
    assert (found["meets_objectives"], len(found["settings"])) == (True, 1)
    assert p95(found["predicted"], TPOT) < 0.026 < p95(found["backtest"], TPOT) < p95(between["predicted"], TPOT)


def test_where_no_setting_is_enough_it_gives_the_fewest_replicas():
    found = answer("overloaded", *SLO)
    assert found["meets_objectives"] is False
    assert p95(found["closest"], TTFT) > 0.6 > p95(found["predicted"], TTFT)
    enough, fewer = (answer("overloaded", *SLO, "--replicas", found["replicas"] - each) for each in (0, 2))
    assert (enough["meets_objectives"], fewer["meets_objectives"]) == (True, False)
    assert not missing(tune("overloaded", *SLO).stdout, "No setting meets", f"{found['replicas']} replicas")


def test_it_says_when_settings_that_it_cannot_predict_may_spare_replicas():
    printed = tune("short-of-slots", *SLO, "--load", 8).stdout
    assert not missing(printed, "No setting that this recording can predict", "Fewer replicas", "--max-num-seqs 48")
    refused = answer("short-of-slots", "--load", 8, *pinned({"max_num_seqs": 48, "max_num_batched_tokens": 256}))
    assert refused["predicted"] is None


def test_no_number_of_replicas_shortens_a_prefill():
    found = answer("long-prompts", "--slo", "ttft.p99=100ms")
    assert (found["meets_objectives"], found["replicas"], found["headroom"]) == (False, None, None)


def test_a_setting_that_clears_an_overload_needs_no_replicas_even_if_its_capacity_is_unknown(monkeypatch):
    known = predictor.Predictor.capacity
    monkeypatch.setattr(predictor.Predictor, "capacity", lambda self, changes: None if changes else known(self, {}))
    found = answer("short-of-blocks")
    assert (found["replicas"], "num_gpu_blocks_override" in found["settings"]) == (1, True)


def test_with_no_objective_each_row_trades_ttft_for_tpot():
    rows = [(p95(each, TTFT), p95(each, TPOT)) for each in answer("long-prompts")["trade"]]
    assert len(rows) > 2
    assert rows == sorted(rows) == sorted(rows, key=lambda row: -row[1])
    assert answer("healthy")["settings"] == {}


def test_the_capacity_is_what_an_overloaded_engine_served():
    served = data(TUNING / "overloaded")["throughput"]["requests_per_second"]
    found = answer("overloaded", "--load", 1.1)
    assert found["capacity"] == pytest.approx(served, rel=0.1)
    assert any("would keep growing" in each for each in found["cautions"])


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("healthy", ["--set", "tensor_parallel_size=2"], "does not model tensor_parallel_size"),
        ("healthy", ["--set", "async_scheduling=false"], "time of every step"),
        ("short-of-slots", ["--set", "max_num_seqs=512", "--load", 100], "recorded"),
        (RECORDING, [], "lacks"),
    ],
)
def test_it_says_why_it_gives_no_figure(name, arguments, reason):
    found = answer(name, *arguments)
    assert (found["predicted"], found["meets_objectives"], found["headroom"]) == (None, None, None)
    assert reason in found["no_prediction"]
    assert words(tune(name, *arguments).stdout).startswith(f"No prediction. {found['no_prediction']}")


def test_a_replay_that_misses_the_recording_predicts_nothing():
    real = source("short-of-slots")
    cost = real.scenario.cost
    faster = replace(real.scenario, cost=replace(cost, times=[each / 2 for each in cost.times]))
    found = tuner.solve(predictor.Predictor(dataclasses.replace(real, scenario=faster), 600), tuner.Question())
    assert (found.plan, "unchanged run" in found.no_prediction) == (None, True)


def test_steps_too_small_to_show_the_price_of_a_token_predict_no_large_ones():
    real = source("overloaded")
    cost = real.scenario.cost
    small = replace(cost, tokens=[1, 256, 512], times=[11e6, 11e6, 13e6])
    found = predictor.Predictor(dataclasses.replace(real, scenario=replace(real.scenario, cost=small)), 600)
    found.checks = []
    with pytest.raises(replayable.NotReplayable, match="too small"):
        found.predict({})


def test_it_never_proposes_memory_that_the_gpu_lacks():
    real = source("short-of-blocks")
    for most in None, real.scenario.limits.blocks + 300:
        found = tuner.solve(predictor.Predictor(dataclasses.replace(real, most_blocks=most), 600), tuner.Question())
        proposed = [each.changes.get("num_gpu_blocks_override") for each in (found.plan, *found.trade)]
        assert max(filter(None, proposed), default=None) == (most and most + 1)  # with vLLM's null block
    assert any("memory for" in it for it in answer("healthy", "--set", "num_gpu_blocks_override=9999999")["cautions"])


def test_it_says_when_clients_waited_for_answers():
    def has_said(name):
        return any("wait for an answer" in each for each in answer(name, "--set", "max_num_seqs=64")["cautions"])

    assert (has_said("chats"), has_said("healthy")) == (True, False)


@pytest.mark.parametrize(
    "arguments",
    [
        *(["--set", each] for each in ("max_num_seqs", "max_num_seqs=0", "max_num_seqs=true", "max_num_seqs=1e3")),
        *(["--set", each] for each in ("max_num_seqs=99999", "enable_prefix_caching=7", "num_gpu_blocks_override=9")),
        *(["--load", each] for each in ("0", "nan", "inf")),
        ["--replicas", "0"],
        ["--slo", "ttft=1s"],
    ],
)
def test_a_bad_value_is_a_usage_error(arguments):
    result = tune("healthy", *arguments)
    assert (result.exit_code, arguments[0] in result.stderr, result.stdout) == (2, True, "")


def test_a_flag_is_taken_for_its_setting():
    assert answer("healthy", "--set", "--Max-Num-Seqs = 64")["settings"] == {"max_num_seqs": 64}


def test_a_stretch_has_the_latency_that_its_requests_had():
    whole = source("short-of-slots")
    part = predictor.Predictor(whole, 60)
    assert len(part.requests) == 60 < len(whole.requests)
    assert [each for each in part.checks if not each.has_passed] == []


def test_the_busiest_stretch_is_where_tokens_arrived_fastest():
    real = source("healthy")
    gaps = [0.01 if 90 <= at < 130 else 1 for at in range(len(real.requests))]
    jobs = [Job(sum(gaps[:at]), 100, 10) for at in range(len(gaps))]
    _, requests = workload.busiest(dataclasses.replace(real, scenario=replace(real.scenario, jobs=jobs)), 40)
    assert real.requests.index(requests[0]) in (90, 91)


def test_a_replica_shares_only_what_its_own_prompts_have_in_common():
    chance, prompts, jobs = random.Random(0), [], []

    def common(one, other):
        return next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), len(one))

    for at in range(60):
        other = chance.randrange(at) if at else -1
        kept = prompts[other][: chance.randrange(len(prompts[other]))] if at else []
        prompts.append(kept + [(at, each) for each in range(20)])
        jobs.append(Job(at, len(prompts[-1]), 1, shares_with=other, shared_tokens=len(kept)))
    shared = [job for replica in workload.spread(jobs, 1, 3) for job in replica if job.shared_tokens]
    assert shared
    for replica in workload.spread(jobs, 1, 3):
        for job in (each for each in replica if each.shared_tokens):
            assert job.shared_tokens <= common(prompts[job.arrival], prompts[replica[job.shares_with].arrival])


def test_each_replica_computes_a_system_prompt_only_once():
    jobs = [Job(0, 100, 1), *(Job(at, 100, 1, shares_with=0, shared_tokens=80) for at in range(1, 9))]
    for replica in workload.spread(jobs, 1, 3):
        assert [(job.shares_with, job.shared_tokens) for job in replica] == [(-1, 0), (0, 80), (0, 80)]


def test_the_json_of_version_1_only_gains_fields():
    def shape(value):
        return {(key, each) for key, it in value.items() for each in shape(it)} if type(value) is dict else {None}

    old = json.loads((SAMPLES / "tuning-v1.json").read_text())
    assert shape(old) <= shape(answer("short-of-slots", *SLO))
