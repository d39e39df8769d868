"""A real recording in the store's first format opens whole. It is of the same program as the sample in JSON."""

import shutil

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from support.recordings import lines
from unit.report.reporting import RECORDING, SAMPLES, data, missing

# tests/support/programs/vllm_offline.py on vLLM 0.36, as tests/support/recording_sample.py records it.
STORED = SAMPLES / "recording-v2"


@pytest.fixture(scope="module")
def sample():
    return data(STORED)


def test_it_opens_whole(sample):
    assert sample["warnings"] == []
    assert sample["totals"] == {"requests": 6, "steps": 608, "preemptions": 4}
    assert [(each["name"], each["count"]) for each in sample["findings"]] == [("late-compile", 2), ("preemption", 4)]
    requests = sorted(sample["requests"], key=lambda each: each["id"])
    assert [(each["input_tokens"], each["output_tokens"]) for each in requests] == [
        (40 + 5 * at, 340) for at in range(6)
    ]
    (engine,) = sample["engines"]
    assert (engine["name"], engine["device_blocks"], engine["block_size"]) == ("vllm", 34, 32)


def test_its_times_stay(sample):
    figures = {name: (each["count"], round(each["p50"] * 1000, 1)) for name, each in sample["latency"].items()}
    assert figures == {
        "time_to_first_token": (6, 393.9),
        "time_per_output_token": (6, 5.7),
        "inter_token_latency": (2034, 2.9),
        "duration": (6, 2310.7),
    }
    assert round(sample["startups"][0]["seconds"], 1) == 24.2


def test_it_says_what_the_json_does_of_the_same_work(sample):
    def work(found):
        requests = sorted(found["requests"], key=lambda each: each["id"])
        blocks = [(each["device_blocks_peak"], each["preemptions"]) for each in requests]
        return blocks, [(each["inputs"], each["step"]) for each in found["compiles"]]

    assert work(sample) == work(data(RECORDING))


def test_a_request_is_found_by_its_id():
    result = CliRunner().invoke(main, ["explain", "5-915f345e", str(STORED)], catch_exceptions=False)
    assert (result.exit_code, missing(result.stdout, "5-915f345e", "1.3 s")) == (0, [])


def test_its_otlp_gives_the_same_report_and_has_no_path_of_its_machine(sample, tmp_path):
    (saved := tmp_path / "saved.jsonl").write_text(text := "".join(lines(STORED)))
    assert data(saved) == sample
    assert {each.partition("/")[0] for each in text.split('"stringValue":"/')[1:]} == {"checkout"}


def test_without_its_end_mark_it_is_unfinished(tmp_path):
    marks = shutil.copytree(STORED, tmp_path / "copy") / "run.jsonl"
    marks.write_text(marks.read_text().splitlines(keepends=True)[0])
    found = {each["name"]: each["summary"] for each in data(marks.parent)["findings"]}
    assert "unfinished" in found["incomplete-data"]


def test_a_request_that_waited_for_both_compiles_gets_their_time_and_their_fix(sample):
    """Request 5 was preempted during the second, so only the first was in one of its own steps."""
    finding = sample["findings"][0]
    said = " ".join(CliRunner().invoke(main, ["explain", "0-b5c9676e", str(STORED)]).stdout.split())
    assert not missing(said, finding["advice"], "The longest of the compiles was of tiny_model")
    table = CliRunner().invoke(main, ["report", str(STORED)]).stdout.splitlines()
    [row] = [line for line in table if line.startswith("5-915f345e")]
    assert row.endswith(f"{finding['seconds'] * 1000:.0f} ms")
