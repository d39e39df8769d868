"""The reader, on the sample of version 1 and on files that are cut short or corrupt."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_llm_inference.dump import reader
from otel_llm_inference.dump.folder import Limits
from otel_llm_inference.dump.replay import plan
from otel_llm_inference.dump.state import Request
from support import dumps
from support.dump_records import inputs_of, traffic, write

SAMPLE = Path(__file__).parents[2] / "samples/input-dump-v1.jsonl"
RECORDS, TRUTH = traffic(25)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["r1", "x"]), inner),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("file") / "dump.jsonl"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("whole"), RECORDS)
    return next(folder.iterdir()).read_bytes()


def read_and_plan(file):
    """Any error but these two fails the test."""
    with suppress(plan.CannotReplay, reader.DumpError):
        plan.make(file)
    with suppress(reader.DumpError):
        return inputs_of(dumps.steps(file))
    return {}


def test_the_sample_of_version_1_opens_whole():
    steps, requests = dumps.steps(SAMPLE), dumps.events(SAMPLE, Request)
    assert not dumps.events(SAMPLE, reader.Gap)
    assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
    assert len(steps) == SAMPLE.read_text().count('"type":"step"')
    assert (requests[0].prompt, requests[0].output, requests[1].trace_id) == ([5] * 40, [43, 44, 45, 46], "ab" * 16)
    [row] = steps[1]["rows"]
    assert (row["phase"], row["token_ids"], row["positions"], row["block_tables"]) == ("decode", [43], [40], [[1, 2]])
    assert (row["prefix_length"], row["input_length"], row["sequence_length"]) == (40, 1, 41)
    assert plan.make(SAMPLE).stretch.failure == (len(steps), "FloatingPointError", "no kernel for a batch of 6")


@seeded
@given(st.data())
def test_a_file_cut_anywhere_gives_exactly_its_whole_steps(file, whole, data):
    kept = whole[: data.draw(st.integers(0, len(whole)))]
    file.write_bytes(kept)
    lines = set(whole.splitlines()).intersection(kept.splitlines())
    count = sum(b'"type":"step"' in line for line in lines)
    assert read_and_plan(file) == {number: TRUTH[number] for number in range(1, count + 1)}


@seeded
@given(st.data(), st.binary(max_size=30))
def test_corrupt_bytes_leave_the_steps_before_them(file, whole, data, junk):
    at = data.draw(st.integers(0, len(whole)))
    file.write_bytes(whole[:at] + junk + whole[at + data.draw(st.integers(0, 200)) :])
    read = read_and_plan(file)
    for number in range(1, whole[:at].rpartition(b"\n")[0].count(b'"type":"step"') + 1):
        assert read[number] == TRUTH[number]


@seeded
@given(st.data(), json_values)
def test_any_value_in_any_field_leaves_the_steps_before_it(file, whole, data, value):
    records = list(map(json.loads, whole.splitlines()))
    at = data.draw(st.integers(0, len(records) - 1))
    records[at][data.draw(st.sampled_from([*records[at], "blocks", "draft_tokens", "output", "extras"]))] = value
    file.write_text("\n".join(map(json.dumps, records)))
    read = read_and_plan(file)
    before = range(1, sum(each["type"] == "step" for each in records[:at]) + 1)
    for number in before:
        assert read[number] == TRUTH[number] or records[at].get("step") == number  # it may now claim that number


def test_a_missing_or_damaged_file_is_a_gap_until_the_next(tmp_path):
    records, truth = traffic(200)
    write(tmp_path, records, Limits(8000, 100, 1 << 30))
    files = sorted(tmp_path.iterdir())
    files[1].unlink()
    files[3].write_bytes(files[3].read_bytes().replace(b'"type":"output"', b'"type":"Output"', 1))
    missing, damaged = dumps.events(tmp_path, reader.Gap)
    assert missing.description == f"the file before {files[2].name} is missing"
    assert f"of {files[3].name} is damaged" in damaged.description
    read = inputs_of(dumps.steps(tmp_path))
    assert 200 in read
    assert read == {number: truth[number] for number in read}


def test_drafts_follow_the_last_token_and_those_on_the_device_are_unknown(tmp_path):
    step = {"type": "step", "time": 0, "step": 1, "role": "target", "requests": ["a"], "prefix_lengths": [2]}
    request = {"type": "request", "id": "a", "prompt": [1, 2], "output": [3], "sampling": {}}
    write(tmp_path, [request, step | {"input_lengths": [3], "draft_tokens": {"a": [9, -1]}}])
    [row] = dumps.steps(tmp_path)[0]["rows"]
    assert (row["token_ids"], row["phase"]) == ([3, 9, None], "decode")
