"""The report of an engine's life, sent by the real reporter."""

import re
import signal
import sys
from pathlib import Path

import pytest

from e2e.recording.running import exports, run, spans
from otel_llm_inference.schema import registry, span
from unit.report.reporting import data, report, words

ENGINE = ["--", sys.executable, str(Path(__file__).with_name("scripted_engine.py"))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("engine")


@pytest.fixture(scope="module")
def result(folder):
    return run(folder, "--out", "out", *ENGINE, env={"OTEL_METRIC_EXPORT_INTERVAL": "50"})


def test_stdout_is_the_commands_own(result):
    assert (result.returncode, result.stdout) == (0, "the program's own output\n")


@pytest.mark.parametrize(
    "expected",
    [
        r"Engine scripted 1\.2, tiny",
        r"KV cache 64 GPU blocks of 16 tokens, 2\.0 MiB a rank 2 x \(64, 16\) int8 Compiles",
        r"Compiles 1 in warm-up \(.*\), 1 after warm-up",
        r"1 compile after warm-up stalled 7 requests .* Step 2: .* on \(7, 1\) int64",
        r"Steps 2 steps, mean batch 7\.0",
        r"70 prefill, 7 decode",
        r"1 preemption paused 1 of 7 requests",
        r"Requests 7 requests; tokens: 70 input, 14 output",
        r"1 hook did not work.* scripted\.capture \(missing\)",
        r"Recording out \(.*\) Page out/report\.html$",
    ],
)
def test_report_says(result, expected):
    assert re.search(expected, words(result.stderr)), result.stderr


def test_it_is_the_report_that_the_recording_gives_later(result, folder):
    later = report(folder / "out").stdout
    assert later[: later.index("Page")] in result.stderr


def test_startup_counts_parallel_ranks_and_nested_phases_once(result, folder):
    shares = data(folder / "out")["startups"][0]["seconds_by_work"]
    expected = {"model load": 4.0, "KV cache set-up": 1.0, "warm-up: decode": 2.0, "warm-up": 1.0}
    assert expected.items() <= shares.items()
    assert shares.keys() - expected.keys() == {"compiling", "other"}


def test_the_largest_requests_come_first(result):
    assert re.findall(r"^(?:small|large)\S+ +(\d+) ", result.stderr, re.MULTILINE) == [*"9654321"]


def test_outsiders_text_is_escaped(result):
    assert "\x1b" not in result.stderr
    assert r"tiny\x1b[31m" in result.stderr
    assert r"large\x1b[2J\nforged, peaked at 9 GPU blocks" in words(result.stderr)


def test_recording_names_its_schema_version(result, folder):
    traces, metrics = next(exports(folder / "out", "traces")), next(exports(folder / "out", "metrics"))
    version = {"key": registry.VERSION_KEY, "value": {"intValue": str(registry.VERSION)}}
    assert version in traces["resourceSpans"][0]["scopeSpans"][0]["scope"]["attributes"]
    assert version in metrics["resourceMetrics"][0]["scopeMetrics"][0]["scope"]["attributes"]


def test_nothing_but_the_recording_is_left(result, folder):
    (black_box,) = set(folder.iterdir()) - {folder / "out"}
    assert not any(black_box.iterdir())


def test_a_killed_engine_is_still_recorded_to_its_end(tmp_path):
    result = run(tmp_path, "--out", "out", *ENGINE, "kill")
    assert result.returncode == 128 + signal.SIGKILL
    assert "1 of 7 requests had not finished" in result.stderr
    assert re.search(r"The engine crashed.*: process \d+ was killed", words(result.stderr))
    assert "Cut short" not in result.stderr
    assert sum(each["name"] == span.REQUEST for each in spans(tmp_path / "out")) == 7
