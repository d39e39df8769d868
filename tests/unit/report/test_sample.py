"""A real recording of the first format opens whole. The expected figures are the rig worker's own count."""

import csv
import io
import json
import shutil
import stat
import subprocess
import sys

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from unit.report.reporting import RECORDING, SAMPLES, data, figures, missing, report, section, shown, words


@pytest.fixture(scope="module")
def sample():
    return data(RECORDING)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RECORDING, tmp_path / "recording")


def test_it_opens_whole(sample):
    assert sample["warnings"] == []
    assert sample["totals"] == {"requests": 6, "steps": 608, "preemptions": 4}
    requests = sorted(sample["requests"], key=lambda each: each["id"])
    assert [each["device_blocks_peak"] for each in requests] == [12, 12, 13, 13, 13, 13]
    assert [each["preemptions"] for each in requests] == [0, 0, 1, 1, 1, 1]
    assert [each["preempted_seconds"] > 0 for each in requests] == [False, False, True, True, True, True]
    assert all(each["queued_seconds"] > 0 and each["host_blocks_peak"] > 0 for each in requests)
    shapes = [(each["inputs"], each["step"]) for each in sample["compiles"]]
    assert shapes == [
        ([f"({size}, 8) float32"], step) for size, step in [(1, None), (2, None), (4, None), (6, 1), (5, 113)]
    ]
    (engine,), (startup,) = sample["engines"], sample["startups"]
    assert (engine["name"], engine["device_blocks"], engine["block_size"]) == ("vllm", 34, 32)
    assert sum(startup["seconds_by_work"].values()) == pytest.approx(startup["seconds"])


def test_findings_are_specific_and_worst_first(sample):
    late, preemption = sample["findings"]
    assert [(each["name"], each["severity"], each["count"]) for each in sample["findings"]] == [
        ("late-compile", "warning", 2),
        ("preemption", "warning", 4),
    ]
    missed, warmed = ["5", "6"], ["1", "2", "4"]
    assert figures(late["summary"]) == sorted(["2", "6", "733 ms", *missed, *warmed])
    assert not missing(late["advice"], *missed, "batch", "torch._dynamo.mark_dynamic")
    assert not missing(preemption["summary"], "4", "6", "1.4 s", "578")
    assert figures(preemption["summary"]).count("4") == 2  # preemptions, and requests
    assert not missing(preemption["advice"], "--gpu-memory-utilization", "--max-num-seqs")


def assert_still_holds(old, new):
    if isinstance(old, dict):
        for field in old.keys() - {"summary", "evidence", "advice", "explanation", "cautions"}:
            assert_still_holds(old[field], new[field])
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            assert_still_holds(*pair)
    else:
        assert new == old


def test_the_json_of_version_1_only_gains_fields(sample):
    old = json.loads((SAMPLES / "report-v1.json").read_text())
    assert old["findings"].pop()["summary"].startswith("No cache holder stands out")  # such a note is not given now
    assert_still_holds(old, sample)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("explanation-v1", ["explain", "chat-tides"]), ("comparison-v1", ["compare", str(RECORDING)])],
)
def test_a_recording_with_parts_gives_what_it_gave(name, arguments):
    """It is that of `scripts/demo transformers`, with paths made relative and the host renamed."""
    printed = CliRunner().invoke(main, [*arguments, "--json", str(SAMPLES / "recording-with-parts")]).stdout
    assert_still_holds(json.loads((SAMPLES / f"{name}.json").read_text()), json.loads(printed))


def test_a_recording_of_the_first_release_is_explained_as_far_as_it_goes():
    text = CliRunner().invoke(main, ["explain", "--slowest", "1", str(RECORDING)]).stdout
    assert not missing(text, "5-821c149a", "3.0 s", "preempted", "1.4 s", "did not split")


def test_the_csv_of_version_1_only_gains_columns_at_the_end():
    old = list(csv.reader((SAMPLES / "requests-v1.csv").read_text().splitlines()))
    new = csv.reader(io.StringIO(report("--csv", RECORDING).stdout))
    assert [row[: len(old[0])] for row in new] == old


def test_the_terminal_leads_with_latency_and_findings_and_ends_with_the_page(folder):
    text = report(folder).stdout
    verdict, latency, first, *_ = text.split("\n\n")
    assert figures(verdict) == ["2", "6", "608"]
    assert list(shown(first)) == ["late-compile"]
    assert [line.split()[0] for line in latency.splitlines()[:5]] == ["Latency", "TTFT", "TPOT", "ITL", "Duration"]
    assert list(shown(text)) == ["late-compile", "preemption"]
    assert "5-821c149a 3.0 s 382 ms 13 2 3.5 ms 1.4 s 367 ms" in words(text)
    assert section(text, "Page") == text.split()[-1] == str(folder / "report.html")
    assert stat.S_IMODE((folder / "report.html").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("names", "code"),
    [("late-compile", 1), ("leak, preemption", 1), ("any", 1), ("leak,stall", 0), ("late_compile", 2)],
)
def test_fail_on(names, code):
    assert report("--json", "--fail-on", names, RECORDING).exit_code == code


def test_only_an_earlier_page_is_replaced(folder):
    assert report(folder).stderr == report(folder).stderr == ""
    (folder / "report.html").write_text("my notes")
    by_default, on_request = report(folder), report("--html", folder / "report.html", folder)
    assert (by_default.exit_code, on_request.exit_code) == (0, 2)
    assert "is not a page of ours" in by_default.stderr
    assert (folder / "report.html").read_text() == "my notes"


def test_saved_json_does_not_spoil_the_folder(folder, sample):
    (folder / "report.json").write_text(json.dumps(sample))
    assert data(folder) == sample


@pytest.mark.parametrize("command", main.commands)
def test_every_help_has_an_example(command):
    assert f"otel-llm-inference {command}" in main.commands[command].help.partition("Example")[2]


def test_the_commands_libraries_stay_out_of_the_engine_and_out_of_help():
    code = "import sys, otel_llm_inference.cli, otel_llm_inference.instrumentor\n"
    code += "print({'rich', 'jinja2', 'msgspec'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
