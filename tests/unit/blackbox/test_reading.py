"""Records as users hand them over: stored by an earlier release, cut short or corrupt."""

import gzip
import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_llm_inference.blackbox import history, record
from otel_llm_inference.cli import main
from otel_llm_inference.journal import events, layout
from otel_llm_inference.journal.records import Record, Unreadable
from otel_llm_inference.journal.tail import Tail
from support.launching import CHECKOUT

SAMPLE = CHECKOUT / "tests/samples/blackbox-v1"
JOURNALS = sorted(SAMPLE.glob("*.gz"))
LARGEST = max(JOURNALS, key=lambda path: path.stat().st_size)
PLAIN = gzip.decompress(LARGEST.read_bytes())
seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
places = (
    st.integers(0, 110)
    | st.integers(layout.HEADER_BYTES, 9000)
    | st.integers(0, 30_000).map(layout.RING_OFFSET.__add__)
)


def show(folder, *options):
    return CliRunner().invoke(main, ["blackbox", str(folder), *options], catch_exceptions=False)


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "record"))


def test_a_version_1_record_opens_whole():
    stored = record.load(SAMPLE)
    recorded = [[event for each in journal.records for event in each.events] for journal in stored.journals]
    assert not stored.problems
    assert not any(isinstance(event, Unreadable) for each in recorded for event in each)
    assert [len(each) for each in recorded] == json.loads((SAMPLE / "events.json").read_text())
    text = show(SAMPLE).output
    assert "was killed, aborted or hit a segmentation fault in step 40, with a batch of 2" in text
    assert "DID NOT END; waiting for rank 0" in text
    assert "blocks=65536, block_size=32" in text


def test_a_record_with_version_2_journals_opens_whole():
    """Real vLLM's core was killed. Four prompts of 75 tokens shared two blocks, and two requests had ended."""
    sample = SAMPLE.with_name("blackbox-journal-v2")
    stored = record.load(sample)
    recorded = [event for journal in stored.journals for each in journal.records for event in each.events]
    assert not stored.problems
    assert not any(isinstance(event, Unreadable) for event in recorded)
    text = show(sample, "--steps", "100").output
    assert re.findall(r"^Step (\d+)", text, re.MULTILINE) == [str(number) for number in range(1, 41)]
    assert "KV blocks: 6 in use" in text
    assert re.findall(r"^ +(\d+) +\d+ +(\d+) +(\d)-", text.rpartition("\nStep ")[2], re.MULTILINE) == [
        ("75", "4", "2"),
        ("75", "4", "3"),
    ]


def test_the_fatal_step_is_shown_though_a_later_one_was_scheduled():
    assert re.findall(r"^Step (\d+)", show(SAMPLE, "--steps", "1").output, re.MULTILINE) == ["40", "41"]


def test_so_is_a_fatal_first_step():
    recorded = [events.EngineSeen("e", "e", "toy", "1", "model")]
    recorded += [events.StepScheduled("e", number, 1, ["a"], [], 4, 0) for number in (1, 2)]
    journal = Tail(1, 0, [Record(at, at, [event]) for at, event in enumerate(recorded)])
    assert list(history.of_engines([journal], 1)[0].steps) == [1, 2]


def written(record):
    """Without what is worked out from earlier records: a batch's members."""
    of_steps = events.StepScheduled | events.StepCompleted
    return record.time, record.sequence, [each.number if isinstance(each, of_steps) else each for each in record.events]


def check_read(name, data):
    """Whatever is read must have been written; if nothing is, the message names the file."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(data)
        read, result = record.load(Path(folder)), show(folder)
    whole = [written(each) for journal in record.load(SAMPLE).journals for each in journal.records]
    assert all(written(each) in whole for journal in read.journals for each in journal.records[::20])
    assert result.exit_code == (0 if read.journals else 2)
    assert read.journals or name in result.output


@seeded
@given(places, st.binary(max_size=40), st.booleans())
def test_a_damaged_journal(at, junk, is_cut):
    check_read("1.journal", PLAIN[:at] + junk + (b"" if is_cut else PLAIN[at + len(junk) :]))


@seeded
@given(st.integers(0, LARGEST.stat().st_size), st.binary(max_size=4), st.booleans())
def test_a_damaged_compressed_journal(at, junk, is_cut):
    data = LARGEST.read_bytes()
    check_read("1.journal.gz", data[:at] + junk + (b"" if is_cut else data[at + len(junk) :]))


def test_a_later_version_is_refused_by_name(copy):
    (copy / "incident.json").write_text('{"version": 2}')
    result = show(copy)
    assert (result.exit_code, "has version 2, and this release reads version 1" in result.output) == (2, True)


@pytest.mark.parametrize("text", ["", "[1]", "{"])
def test_a_damaged_incident_costs_only_itself(copy, text):
    (copy / "incident.json").write_text(text)
    result = show(copy)
    assert "incident.json is skipped" in result.output
    assert "Step 40" in result.output


def test_a_strangers_text_stays_text(copy):
    (copy / "incident.json").write_text(json.dumps({"version": 1, "kind": "crash", "cause": "\x1b[2J", "stacks": "\a"}))
    assert not {"\x1b", "\a"} & set(show(copy).output)


def test_a_crash_is_newer_than_a_stall_in_the_same_second(tmp_path):
    for kind in "crash", "stall":
        shutil.copytree(SAMPLE, tmp_path / f"{kind}-20260101-000000-x")
    assert f"Record: {tmp_path}/crash-" in show(tmp_path).output


def test_an_empty_folder(tmp_path):
    assert "has no black box record" in show(tmp_path).output


def test_the_oldest_records_go_and_nothing_else_does(tmp_path):
    (theirs := tmp_path / "crash-2001-notes").mkdir()
    kept = [record.keep({}, tmp_path, "crash", "cause", when=second) for second in range(20)]
    assert sorted(tmp_path.iterdir()) == sorted([theirs, *kept[-record.MAX_KEPT["crash"] :]])
