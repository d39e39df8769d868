"""The report's findings on recordings of real vLLM that need tuning."""

import json

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.report.analysis.tuning import predictor
from otel_llm_inference.report.wording import precise
from unit.report.reporting import SAMPLES, data, missing, report, request, said, shown, span, write

pytestmark = pytest.mark.slow
TUNING = SAMPLES / "tuning"
OF_SCHEDULER = "slo", "overload", "queueing", "interference", "preemption", "prefix-cache"


def findings(name, *arguments):
    return {each["name"]: each for each in data(TUNING / name, *arguments)["findings"] if each["name"] in OF_SCHEDULER}


def p95(figures, kind="time_to_first_token"):
    return figures["latency"][kind]["p95"]


def test_a_healthy_server_is_left_alone():
    assert findings("healthy") == {}


def test_short_waits_for_slots_are_a_warning_with_a_value_and_its_gain():
    assert max(each["queued_seconds"] for each in data(TUNING / "short-of-slots")["requests"]) < 5
    (found,) = findings("short-of-slots").values()
    prediction = found["prediction"]
    assert (found["name"], found["severity"], [*prediction["settings"]]) == ("queueing", "warning", ["max_num_seqs"])
    gain = (precise(p95(prediction[each])) for each in ("backtest", "predicted"))
    assert not missing(found["advice"], f"--max-num-seqs {prediction['settings']['max_num_seqs']}", *gain, "Price")


def test_a_server_that_meets_its_objectives_is_only_told_what_it_could_win():
    found = findings("short-of-slots", "--slo", "ttft.p95=3s")
    assert {name: each["severity"] for name, each in found.items()} == {"queueing": "note"}


def test_a_setting_that_does_not_help_is_not_advised():
    found = findings("long-prompts")["interference"]
    assert (found["prediction"]["settings"], found["prediction"]["replicas"]) == ({}, 2)
    assert "--max-num" not in found["advice"]


def test_an_objective_decides_the_trade_and_its_price_is_said():
    found = findings("long-prompts", "--slo", "ttft.p95=1.6s,tpot.p95=26ms")
    assert found["slo"]["advice"] == found["interference"]["advice"]
    gain, price = found["slo"]["advice"].split("Price")
    assert ("TPOT p95" in gain, "TTFT p95" in price) == (True, True)


@pytest.mark.parametrize("can_replay", [True, False])
def test_overload_is_named_first_with_both_rates(monkeypatch, can_replay):
    if not can_replay:
        monkeypatch.setattr(predictor, "MIN_REQUESTS", 1000)
    whole = data(TUNING / "overloaded")
    found = whole["findings"][0]
    arrived, served = (float(each) for each in found["summary"].split() if each[0].isdigit())
    assert found["name"] == "overload"
    assert arrived == pytest.approx(28, rel=0.2)  # the rate of the client's Poisson arrivals
    assert served == pytest.approx(whole["throughput"]["requests_per_second"], rel=0.15)
    assert ("predicted" in found["summary"]) == can_replay  # otherwise the rate was measured
    assert found["advice"].endswith("[untested]") != can_replay
    assert ("No fix could be tested" in said(found)) != can_replay
    assert not can_replay or found["prediction"]["replicas"] > arrived / served


def test_clients_that_wait_for_answers_cannot_overload():
    assert "overload" not in findings("chats")


@pytest.mark.parametrize("name", ["overloaded", "short-of-blocks", "chats"])
def test_all_findings_and_explain_give_one_plan(name, tmp_path):
    found = findings(name)
    (advice,) = {each["advice"] for each in found.values()}
    assert len(found) > 1
    in_terminal = shown(report(TUNING / name, "--html", tmp_path / "page.html").stdout)
    assert sum(advice in text for _, text in in_terminal.values()) == 1
    assert (tmp_path / "page.html").read_text().count(advice) > len(found)
    explained = CliRunner().invoke(main, ["explain", "--json", "--slowest", "50", str(TUNING / name)])
    assert {each["advice"] for each in json.loads(explained.stdout)["requests"]} - {None} == {advice}


def test_each_objective_is_explained_by_its_own_side_of_the_first_token(tmp_path):
    spent = {"queue.kv_blocks": 0.9, "prefill": 0.1, "interference": 8.0, "decode": 1.0}
    known = {"request.time_to_first_token": 1.0, "gen_ai.usage.output_tokens": 10}
    whole = request("late", 0, 10, 1, known | {f"request.time.{part}": each for part, each in spent.items()})
    phases = ("queue", 0, 0.9), ("prefill", 0.9, 1), ("decode", 1, 10)
    path = write(tmp_path, whole, *(span(f"request.{name}", *times, parent=whole) for name, *times in phases))
    before, after = data(path, "--slo", "ttft.p95=500ms,tpot.p95=50ms")["findings"][0]["evidence"][:2]
    assert before.endswith("before the first token, they spent 90% waiting for KV blocks, 10% in their own prefill.")
    assert after.endswith(
        "after the first token, they spent 89% held up by other requests (estimated), 11% in their own decode."
    )


def test_a_queue_that_cost_next_to_nothing_is_no_finding_though_the_plan_would_end_it():
    requests = data(TUNING / "chats")["requests"]
    assert sum(each["queued_seconds"] for each in requests) < 0.02 * sum(each["seconds"] for each in requests)
    assert findings("chats").keys() == {"prefix-cache", "interference"}
