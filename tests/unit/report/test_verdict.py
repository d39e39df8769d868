"""What "Healthy" says that it was checked against."""

from otel_llm_inference.report.analysis import verdict
from otel_llm_inference.report.analysis.finding import NAMES
from unit.report.reporting import data, missing, report, request, section, span, write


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


def test_a_program_with_only_steps_is_not_checked_for_what_happens_to_requests(tmp_path):
    checks = data(write(tmp_path, span("step", 0, 1, {"step.number": 1})))["checks"]
    assert checks["made"] == ["crashes and stalls", "compiles", "slow and failed steps"]
    assert list(checks["not_made"]) == ["requests"]


def test_what_a_gate_could_not_see_is_unchecked(tmp_path):
    path = write(tmp_path, request("req-a", 0, 1, 3))
    why = data(path)["checks"]["not_made"]["NaN logits"]
    result = report("--fail-on", "corrupted-output", path)
    assert (result.exit_code, why in " ".join(result.stderr.split())) == (1, True)
