"""The report of an engine's life, sent by the real reporter."""

import re
import signal
import sys
from pathlib import Path

import pytest

from e2e.recording.running import run
from otel_llm_inference.schema import attr, registry, span
from support.recordings import exports, spans
from unit.report.reporting import data, figures, missing, report, section, shown

ENGINE = ["--", sys.executable, str(Path(__file__).with_name("scripted_engine.py"))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("engine")


@pytest.fixture(scope="module")
def result(folder):
    return run(folder, "--out", "out", *ENGINE)


def test_stdout_is_the_commands_own(result):
    assert (result.returncode, result.stdout) == (0, "the program's own output\n")


@pytest.mark.parametrize(
    ("heading", "events"),
    [
        ("Engine", ["scripted", "1.2", "tiny"]),
        ("KV cache", ["64", "16", "2.0 MiB", "2 x (64, 16) int8"]),
        ("Steps", ["2", "7.0", "70 prefill", "7 decode"]),
        ("Requests", ["7", "70 input", "14 output"]),
        ("Recording", ["out"]),
    ],
)
def test_the_overview_gives(result, heading, events):
    assert not missing(section(result.stderr, heading), *events)


def test_the_ranks_share_a_layout_and_the_page_comes_last(result):
    assert section(result.stderr, "KV cache").count("int8") == 1
    assert section(result.stderr, "Page") == result.stderr.split()[-1] == "out/report.html"


def test_a_compile_is_counted_in_each_stage(result, folder):
    assert [each["stage"] for each in data(folder / "out")["compiles"]] == ["warmup", "serving"]
    assert [each for each in figures(section(result.stderr, "Compiles")) if each.isdigit()] == ["1", "1"]


@pytest.mark.parametrize(
    ("name", "counts", "events"),
    [
        ("late-compile", ["1", "7"], ["2", "(7, 1) int64"]),
        ("preemption", ["1", "1", "7"], []),
        ("incomplete-data", ["1"], ["scripted.capture", "missing"]),
    ],
)
def test_it_finds(result, folder, name, counts, events):
    (finding,) = (each for each in data(folder / "out")["findings"] if each["name"] == name)
    severity, text = shown(result.stderr)[name]
    assert (severity, finding["count"]) == ("warning", 1)
    assert [each for each in figures(finding["summary"]) if each.isdigit()] == counts
    assert not missing(text, *counts, *events)


def test_it_is_the_report_that_the_recording_gives_later(result, folder):
    later = report(folder / "out").stdout
    assert later[: later.index("Page")] in result.stderr


def test_startup_counts_parallel_ranks_and_nested_phases_once(result, folder):
    shares = data(folder / "out")["startups"][0]["seconds_by_work"]
    expected = {"model load": 4.0, "KV cache set-up": 1.0, "warm-up: decode": 2.0, "warm-up": 1.0}
    assert expected.items() <= shares.items()
    assert shares.keys() - expected.keys() == {"compiling", "other"}


def test_each_request_has_a_row_with_its_blocks(result):
    rows = re.findall(r"^(?:small|large)\S+ +(?:[\d.<]+ m?s +){2}(\d+) ", result.stderr, re.MULTILINE)
    assert sorted(rows, key=int) == [*"123456", "19"]


def test_it_says_where_it_records_before_the_command_starts(result):
    assert result.stderr.startswith("otel-llm-inference: recording in out\n")


def test_outsiders_text_is_escaped(result):
    assert "\x1b" not in result.stderr
    assert r"tiny\x1b[31m" in result.stderr
    assert not missing(shown(result.stderr)["large-holder"][1], r"large\x1b[2J\nforged", "19")


def test_recording_names_its_schema_version(result, folder):
    traces, metrics = exports(folder / "out", "traces")[0], exports(folder / "out", "metrics")[0]
    version = {"key": registry.VERSION_KEY, "value": {"intValue": str(registry.VERSION)}}
    assert version in traces["resourceSpans"][0]["scopeSpans"][0]["scope"]["attributes"]
    assert version in metrics["resourceMetrics"][0]["scopeMetrics"][0]["scope"]["attributes"]


def test_nothing_but_the_recording_is_left(result, folder):
    (black_box,) = set(folder.iterdir()) - {folder / "out"}
    assert not any(black_box.iterdir())


def test_a_killed_engine_is_still_recorded_to_its_end(tmp_path):
    result = run(tmp_path, "--out", "out", *ENGINE, "kill")
    assert result.returncode == 128 + signal.SIGKILL
    findings = {each["name"]: each for each in data(tmp_path / "out")["findings"]}
    assert list(shown(result.stderr)) == list(findings)
    assert (findings["failed-request"]["severity"], figures(findings["failed-request"]["summary"])) == (
        "warning",
        ["1", "7"],
    )
    (crash,) = (each for each in spans(tmp_path / "out") if each["name"] == span.CRASH)
    known = {each["key"]: each["value"] for each in crash["attributes"]}
    assert known[attr.ERROR_TYPE] == {"stringValue": "killed"}
    assert not missing(findings["crash"]["summary"], known[attr.PID]["intValue"], "killed")
    assert "Cut short" not in result.stderr
    assert sum(each["name"] == span.REQUEST for each in spans(tmp_path / "out")) == 7
