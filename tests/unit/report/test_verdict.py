"""What "Healthy" says that it was checked against."""

import pytest

from otel_llm_inference.report.analysis import verdict
from otel_llm_inference.report.analysis.finding import NAMES
from support.folding import Fold
from unit.report.reporting import SAMPLES, data, missing, point, report, request, section, span, write


def test_each_finding_about_the_engine_is_in_one_subject():
    listed = [name for each in verdict.SUBJECTS for name in each.findings.split()]
    assert sorted([*listed, "slo", "incomplete-data", "failed-command"]) == sorted(NAMES)


def test_latency_is_vouched_for_only_against_an_objective(tmp_path):
    path = write(tmp_path, request("req-a", 0, 600, 3))
    text = report(path).stdout
    assert not missing(text.splitlines()[0], "Healthy", "Latency was not judged")
    assert not missing(section(text, "Unchecked"), "latency", "--slo", "NaN logits", "VLLM_COMPUTE_NANS_IN_LOGITS")
    assert not missing(section(text, "Checked"), "crashes", "failed requests")
    assert "Latency was not judged" in (tmp_path / "made-up.report.html").read_text()

    text = report("--slo", "duration.p95=700s", path).stdout
    assert not missing(text.splitlines()[0], "Healthy", "Every objective was met")
    assert "duration.p95=700s" in section(text, "Checked")
    assert "latency" not in section(text, "Unchecked")
    assert not {"Healthy:", "Checked"} & set(report("--slo", "duration.p95=1s", path).stdout.split())


def test_an_engine_with_no_pool_is_not_said_to_be_free_of_preemptions_and_leaks(tmp_path):
    without, with_pool = write(tmp_path, request("req-a", 0, 1, 3)), SAMPLES / "tuning" / "healthy"
    said = [report(path, "--html", tmp_path / "page.html").stdout.splitlines()[0] for path in (without, with_pool)]
    assert [("Healthy" in each, "preemption, leak" in each) for each in said] == [(True, False), (True, True)]


def test_a_program_with_only_steps_is_not_checked_for_what_happens_to_requests(tmp_path):
    checks = data(write(tmp_path, span("step", 0, 1, {"step.number": 1})))["checks"]
    assert checks["made"] == ["crashes", "stalls", "compiles", "slow and failed steps"]
    assert list(checks["not_made"]) == ["requests"]


def test_what_a_gate_could_not_see_is_unchecked(tmp_path):
    path = write(tmp_path, request("req-a", 0, 1, 3))
    why = data(path)["checks"]["not_made"]["NaN logits"]
    result = report("--fail-on", "corrupted-output", path)
    assert (result.exit_code, why in " ".join(result.stderr.split())) == (1, True)


def test_data_parallel_ranks_are_checked_for_uneven_load(tmp_path):
    def made(ranks):
        zeros = [point("crashes", 0, {"engine.data_parallel_rank": rank}) for rank in range(ranks)]
        return data(write(tmp_path, request("req-a", 0, 1, 3), *zeros))["checks"]["made"]

    assert ["uneven load" in made(ranks) for ranks in (1, 2)] == [False, True]


@pytest.mark.parametrize("seconds", [0, 30])
def test_stalls_are_vouched_for_only_if_they_were_looked_for(tmp_path, seconds):
    counted = Fold(stall_seconds=seconds).read().points("stalls")
    path = write(tmp_path, request("req-a", 0, 1, 3), point("crashes", 0), *(point("stalls", 0) for _ in counted))
    text = report(path).stdout
    assert ("stall" in text.splitlines()[0], "STALL_SECONDS" in section(text, "Unchecked")) == (
        seconds > 0,
        not seconds,
    )
    assert ("STALL_SECONDS" in report("--fail-on", "stall", path).stderr) == (not seconds)


@pytest.mark.parametrize("is_analysed", [False, True])
def test_a_prefix_cache_that_is_not_analysed_is_unchecked(tmp_path, is_analysed):
    pool = span("kv_cache.init", 0, 1, {"kv_cache.blocks": 100})
    misses = [point("kv_cache.misses", 50, {"miss.cause": "new"})] * is_analysed
    checks = data(write(tmp_path, pool, request("req-a", 0, 1, 3), *misses))["checks"]
    assert "prefix-cache misses" in checks["made" if is_analysed else "not_made"]
