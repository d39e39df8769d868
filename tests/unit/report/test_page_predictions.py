"""The page's predictions, in a browser, against what `tune` and `report` print for recordings of real vLLM."""

import json
import math
import re

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.report.analysis.tuning import predictor
from otel_llm_inference.report.output.page import predictions
from otel_llm_inference.report.wording import precise
from unit.report.reporting import RECORDING, SAMPLES, data, report

pytestmark = pytest.mark.slow
TUNING = SAMPLES / "tuning"
SHORT_OF_SLOTS, SLO = TUNING / "short-of-slots", ("--slo", "ttft.p95=600ms,tpot.p95=35ms")


def tune(*arguments):
    return CliRunner().invoke(main, ["tune", *map(str, arguments)], catch_exceptions=False).stdout


def rows(page, setup):
    return [" ".join(each.split()) for each in page.locator(f"#setup-{setup} tr").all_inner_texts()]


def centre(shape):
    box = shape.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def dots(chart, setup):
    """Each dot's words and its place on the screen, by its load."""
    found = chart.locator(f".setup-{setup} circle").evaluate_all(
        """dots => dots.map((dot) => {
            const box = dot.getBoundingClientRect();
            return [dot.textContent, box.x + box.width / 2, box.y + box.height / 2];
        })"""
    )
    return {float(re.search(r"at ([\d.]+) times", each[0])[1]): each for each in found}


def test_a_fix_and_its_curve_are_what_tune_predicts(opened):
    printed, answer = " ".join(tune(*SLO, SHORT_OF_SLOTS).split()), json.loads(tune("--json", *SLO, SHORT_OF_SLOTS))
    heavier = json.loads(tune("--json", "--set", "max_num_seqs=12", "--load", 2, SHORT_OF_SLOTS))
    slowest = heavier["predicted"]["latency"]["time_to_first_token"]["p95"]
    with opened(SHORT_OF_SLOTS, *SLO) as page:
        titles = page.locator(".setup h4").all_inner_texts()
        assert titles == ["Now: The recorded settings", "Fix 1: Set --max-num-seqs 12 (now 8)"]
        assert "TTFT p95 1.29 s 1.33 s +3% 255 ms -81%" in rows(page, 1)
        assert " ".join(rows(page, 1)) in printed
        assert all(line in printed for line in page.locator("#setup-1 dd div").all_inner_texts())

        chart = page.locator(".load-chart", has_text="TTFT p95")
        now, fixed = dots(chart, 0), dots(chart, 1)
        assert fixed[2][0] == f"Fix 1: {precise(slowest)} at 2.00 times the load, and the queue keeps growing"
        assert fixed[1][0] == "Fix 1: 255 ms at 1.00 times the load"
        assert chart.locator(".recorded").text_content() == "Recorded: 1.29 s"
        assert centre(chart.locator(".recorded")) == pytest.approx(now[1][1:], abs=2)
        assert centre(chart.locator(".load-tick", has_text="1.5"))[0] == pytest.approx(fixed[1.5][1], abs=1)

        _, objective = centre(chart.locator(".objective path"))
        low, high = fixed[1][2], fixed[2][2]
        assert (low - objective) / (low - high) == pytest.approx(math.log(0.6 / 0.255, slowest / 0.255), abs=0.01)
        assert max(load for load, (*_, y) in fixed.items() if y >= objective) == round(answer["headroom"], 2)
        assert now[1][2] < objective

        overloaded = [load for load in fixed if load * 4.85 > answer["capacity"]]
        assert chart.locator(".setup-1 .overloaded").count() == len(overloaded) > 0


def test_findings_with_one_fix_share_it_and_it_fits_a_phone(opened):
    advised = [each["name"] for each in data(TUNING / "overloaded")["findings"] if each["prediction"]]
    with opened(TUNING / "overloaded", viewport={"width": 420, "height": 800}) as page:
        assert page.locator(".setup h4").all_inner_texts()[1:] == ["Fix 1: Spread the load over 6 replicas"]
        assert page.locator("#setup-1 dd").first.inner_text().split(", ") == advised
        assert page.locator(".load-chart").count() == 2
        assert page.locator(".load-chart .objective").count() == 0
        assert page.locator("#predictions").evaluate("card => card.scrollWidth <= card.clientWidth")


def test_a_refusal_is_shown_with_its_reason_and_no_figure(opened):
    with opened(RECORDING) as page:
        assert page.locator("#predictions p").inner_text() == " ".join(tune(RECORDING).split())
        assert page.locator("#predictions").locator("svg, table").count() == 0


def test_a_replay_that_does_not_match_the_recording_draws_nothing(opened, monkeypatch):
    monkeypatch.setitem(predictor._TOLERANCES, predictor.TTFT, (0, 0))
    with opened(SHORT_OF_SLOTS) as page:
        assert "gives a TTFT p50 of 349 ms, but it was 335 ms." in page.locator("#predictions p").inner_text()
        assert page.locator("#predictions").locator("svg, table").count() == 0


def test_a_large_healthy_recording_is_charted_once_it_has_an_objective(tmp_path, monkeypatch):
    monkeypatch.setattr(predictions, "MAX_UNASKED_REQUESTS", 20)
    for arguments, charts in ((), 0), (SLO, 2):
        assert report("--html", page := tmp_path / "page.html", *arguments, TUNING / "healthy").exit_code == 0
        assert page.read_text().count('class="load-chart"') == charts
        assert ("if you give `--slo`" in page.read_text()) == (not charts)
