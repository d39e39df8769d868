import contextlib
import os
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from otel_llm_inference import native
from otel_llm_inference.journal import layout
from otel_llm_inference.journal.events import (
    Event,
    HookChanged,
    LastingEvent,
    RequestFinished,
    RequestQueued,
    ServerReplied,
    TaskEnded,
    ThreadWait,
)
from otel_llm_inference.journal.reader import JournalReader
from otel_llm_inference.journal.records import Unreadable
from otel_llm_inference.journal.writer import JournalWriter

RING_BYTES = 2048
seeded = settings(
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
any_text = st.text(st.characters(codec="utf-8"), max_size=30) | st.text(st.characters(codec="ascii"), max_size=30)
VALUES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | any_text


@pytest.fixture(autouse=True, params=["extension", "python"])
def ring(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(native, "extension", None)


def read(reader):
    """The new events, and how many were lost before them."""
    reader.drain()
    records = []
    while taken := reader.take(1 << 63)[0]:
        records += taken
    return [event for record in records for event in record.events], sum(record.lost for record in records)


@contextlib.contextmanager
def journal(ring_bytes=RING_BYTES):
    with tempfile.TemporaryDirectory() as folder:
        writer = JournalWriter(Path(folder), layout.RING_OFFSET + ring_bytes)
        with contextlib.closing(writer), contextlib.closing(JournalReader(writer.path)) as reader:
            yield writer, reader


def numbered(number, text=""):
    return RequestFinished("engine", text, "stop", number, 0)


@seeded
@given(st.lists(st.lists(any_text, min_size=1, max_size=40), max_size=8))
def test_a_reader_gets_the_newest_events_in_order_and_counts_the_rest(bursts):
    with journal() as (writer, reader):
        for texts in bursts:
            written, gaps = [numbered(at, text) for at, text in enumerate(texts)], writer.gaps
            for event in written:
                writer.append([event])
            found, lost = read(reader)
            assert found == written[lost:]
            assert lost < len(written)
            assert writer.gaps == gaps + bool(lost)


@seeded
@given(st.integers(0, RING_BYTES - 1), st.binary(min_size=1, max_size=20))
def test_damage_loses_only_the_records_that_it_touches(offset, junk):
    written = [numbered(at) for at in range(20)]
    with journal() as (writer, reader):
        for event in written:
            writer.append([event])
        with open(writer.path, "r+b") as file:
            file.seek(layout.RING_OFFSET + offset)
            file.write(junk)
        found, _ = read(reader)
    assert found == [event for event in written if event in found]
    assert len(found) >= len(written) - 2


@seeded
@given(st.lists(st.lists(any_text, min_size=1, max_size=5), min_size=1, max_size=3))
def test_events_written_together_are_read_in_order_with_none_lost(groups):
    written = [[numbered(at, text) for at, text in enumerate(texts)] for texts in groups]
    with journal() as (writer, reader):
        for group in written:
            writer.append(group)
            found, lost = read(reader)
            assert (found, lost) == (group, 0)


def test_a_loss_is_counted_in_events_however_they_were_written():
    with journal() as (writer, reader):
        for at in range(100):
            writer.append([numbered(at), numbered(at), numbered(at)])
        found, lost = read(reader)
    assert 0 < len(found) == 300 - lost < 300


def test_events_that_are_too_large_together_are_written_one_by_one():
    written = [numbered(at, "x" * 300) for at in range(4)]
    with journal() as (writer, reader):
        writer.append(written)
        found, lost = read(reader)
    assert (found, lost) == (written, 0)


def test_a_huge_id_is_shortened_alike_alone_and_among_other_events():
    id = "x" * 5000
    with journal() as (writer, reader):
        writer.append([RequestQueued("engine", id, "chat", 1, 1), numbered(1)])
        writer.append([numbered(2), numbered(3, id)])
        writer.append([numbered(4, id)])
        ids = [event.request for event in read(reader)[0]]
    assert ids == [ids[0], "", "", ids[0], ids[0]]
    assert ids[0].startswith("x" * 100)
    assert len(ids[0]) <= 200


def test_lasting_events_outlive_any_overrun():
    with journal() as (writer, reader):
        writer.append_lasting(HookChanged("hook", "active"))
        for at in range(500):
            writer.append([numbered(at)])
        assert read(reader)[0][0] == HookChanged("hook", "active")


def test_an_event_too_large_for_the_ring_is_counted_as_lost():
    with journal() as (writer, reader):
        writer.append([TaskEnded(1, 1, {"text": "x" * RING_BYTES}, None)])
        writer.append([numbered(2)])
        found, lost = read(reader)
    assert (found, lost) == ([numbered(2)], 1)


def test_an_engines_own_kinds_of_number_and_text_are_written_as_plain_ones():
    class Count:
        def __index__(self):
            return 7

    class Name(str):
        pass

    with journal() as (writer, reader):
        for event in numbered(Count()), numbered(1, Name("\u00e9")), numbered(1 << 127, "\ud800"), numbered(1 << 127):
            writer.append([event])
        found, _ = read(reader)
    assert found == [numbered(7), numbered(1, "\u00e9"), numbered(1 << 127, "\\ud800"), numbered(1 << 127)]


@seeded
@given(
    st.dictionaries(any_text, st.recursive(VALUES, lambda inner: st.lists(inner, max_size=3), max_leaves=4), max_size=3)
)
def test_any_plain_value_is_read_as_it_was_written(values):
    with journal(1 << 16) as (writer, reader):
        writer.append(written := [TaskEnded(-1, 0, values, None)])
        assert read(reader) == (written, 0)


def test_an_event_that_cannot_be_read_is_named_and_costs_only_itself():
    with journal() as (writer, reader):
        writer.append([numbered(1), (99, "engine"), numbered("two"), numbered(3)])
        found, lost = read(reader)
    assert (found[::3], lost) == ([numbered(1), numbered(3)], 0)
    assert list(map(type, found[1:3])) == [Unreadable, Unreadable]


def test_a_backlog_outlasts_the_ring():
    with journal() as (writer, reader):
        for at in range(1000):
            writer.append([numbered(at)])
            reader.drain()
        assert read(reader) == ([numbered(at) for at in range(1000)], 0)


def test_a_long_backlog_is_held_in_a_fraction_of_its_size(monkeypatch):
    monkeypatch.setattr("otel_llm_inference.journal.reader.PLAIN_BACKLOG_BYTES", 1 << 16)
    written = [numbered(at, f"cmpl-{at:032x}") for at in range(20_000)]
    with journal(1 << 16) as (writer, reader):
        for at in range(0, len(written), 200):
            writer.append(written[at : at + 200])
            reader.drain()
        assert reader.backlog_bytes < writer.header[layout.RING_HEAD_WORD] / 4
        assert (read(reader), reader.backlog_bytes) == ((written, 0), 0)


@seeded
@given(st.lists(st.tuples(st.sampled_from(["remove", "empty", "halve"]), st.integers(0, 12)), min_size=1, max_size=6))
def test_a_renewed_journal_loses_nothing_that_was_written_after_its_fault(faults):
    harm = {"remove": Path.unlink, "empty": lambda path: os.truncate(path, 0), "halve": lambda p: os.truncate(p, 4096)}
    with journal() as (writer, reader):
        writer.append_lasting(HookChanged("hook", "active"))
        assert (read(reader), writer.fault()) == (([HookChanged("hook", "active")], 0), None)
        for kind, count in faults:
            harm[kind](writer.path)
            for event in (written := [numbered(at) for at in range(count)]):
                writer.append([event])
            assert writer.fault()
            writer.renew()
            writer.append([numbered(99)])
            assert (read(reader), writer.fault()) == (([*written, numbered(99)], 0), None)
        with contextlib.closing(JournalReader(writer.path)) as newcomer:
            found, _ = read(newcomer)
        assert (found[0], found[-1]) == (HookChanged("hook", "active"), numbered(99))


def test_a_file_that_takes_the_number_of_a_journals_descriptor_is_left_alone(tmp_path):
    writer = JournalWriter(tmp_path, layout.RING_OFFSET + RING_BYTES)
    [fd] = [int(each.name) for each in Path("/proc/self/fd").iterdir() if each.resolve() == writer.path]
    with open(tmp_path / "theirs", "wb") as theirs:
        os.dup2(theirs.fileno(), fd)
    writer.append([numbered(1)])
    writer.close()
    with open(fd, "wb") as theirs:
        theirs.write(b"only this")
    assert (tmp_path / "theirs").read_bytes() == b"only this"


def test_only_its_owner_can_read_a_journal():
    with journal() as (writer, _):
        assert stat.S_IMODE(writer.path.stat().st_mode) == 0o600


@pytest.mark.parametrize("kind", [each for each in Event.__subclasses__() if each not in (LastingEvent, Unreadable)])
def test_no_kind_of_event_is_left_to_the_slow_encoder(kind):
    with journal() as (writer, _):
        assert writer.ring.append([kind(*[0] * len(kind.__struct_fields__))])


def test_nor_is_a_wait_for_a_thread():
    replied = ServerReplied("e", ["r"], 200, thread_waits=[ThreadWait("p", 9, [("id", None, 4)])])
    with journal() as (writer, reader):
        assert writer.ring.append([replied])
        assert read(reader) == ([replied], 0)
