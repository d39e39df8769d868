"""A culprit on another data-parallel rank is named alike in the finding, by `explain` and on the page."""

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from unit.report.reporting import data, report, said, span, words, write


@pytest.mark.parametrize(("id", "who"), [("whale", "whale"), ("", "A request")])
def test_the_rank_is_named(tmp_path, id, who):
    blame = {"ids": [id, "near"], "parts": ["interference"] * 2, "seconds": [5.0, 1.0], "ranks": [3, -1]}
    frozen = {"request.id": "frozen", "request.time.interference": 6.0, "request.time.decode": 2.0}
    path = write(
        tmp_path, span("request", 0, 8, frozen | {f"request.delayed_by.{key}": it for key, it in blame.items()})
    )
    after_id = " on data-parallel rank 3 was in prefill"
    explained = words(CliRunner().invoke(main, ["explain", "frozen", str(path)], catch_exceptions=False).output)
    assert f"{who}{after_id}, which cost it 5.0 s. near was in prefill" in explained
    (finding,) = (each for each in data(path)["findings"] if each["name"] == "interference")
    assert who + after_id in said(finding)
    report(path, "--html", page := tmp_path / "page.html")
    assert f"{after_id}, which cost it 5.0 s." in page.read_text()
