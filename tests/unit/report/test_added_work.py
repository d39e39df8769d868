"""The finding, `explain` and the page say what a culprit did, and their advice fits that."""

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from unit.report.reporting import data, report, said, span, words, write

CASES = {
    "encoder": ("images or other media", "had images or other media encoded", "Allow a prompt fewer images"),
    "logprobs": ("logprobs", "asked for logprobs", "Allow fewer logprobs"),
    "structured_output": ("structured output", "asked for structured output", "Use simpler schemas"),
    "penalties": ("sampling penalties", "asked for penalties or a logit bias", "Leave out penalties"),
}


def victim(id, culprit, work):
    blame = {"ids": ["near", culprit], "parts": ["interference"] * 2, "seconds": [1.0, 5.0], "work": ["prefill", work]}
    known = {"request.id": id, "request.time.interference": 6.0, "request.time.decode": 2.0}
    return span("request", 0, 8, known | {f"request.delayed_by.{key}": it for key, it in blame.items()})


def interference(path):
    (finding,) = (each for each in data(path)["findings"] if each["name"] == "interference")
    return finding


@pytest.mark.parametrize("work", CASES)
def test_the_work_is_named(tmp_path, work):
    (noun, deed, advice), path = CASES[work], write(tmp_path, victim("frozen", "costly", work))
    explained = words(CliRunner().invoke(main, ["explain", "frozen", str(path)], catch_exceptions=False).output)
    assert explained.count(f"held up by other requests' {noun}") == 2
    assert f"costly {deed}, which cost it 5.0 s." in explained
    assert "near was in prefill, which cost it 1.0 s." in explained
    assert advice in explained
    finding = interference(path)
    assert finding["severity"] == "warning"
    assert all(each in said(finding) for each in (f"Other requests' {noun} held up", f"costly {deed}", advice))
    report(path, "--html", page := tmp_path / "page.html")
    assert f"{deed}, which cost it 5.0 s." in page.read_text()


def test_requests_that_all_bring_images_pay_for_each_others_by_design(tmp_path):
    path = write(tmp_path, victim("one", "other", "encoder"), victim("other", "one", "encoder"))
    assert interference(path)["severity"] == "note"


def test_work_of_a_later_release_is_not_taken_for_prefill(tmp_path):
    assert "costly was there" in said(interference(write(tmp_path, victim("frozen", "costly", "unheard of"))))
