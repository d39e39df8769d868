import contextlib
import stat
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from otel_llm_inference.journal import layout
from otel_llm_inference.journal.events import HookChanged, RequestFinished, RequestQueued
from otel_llm_inference.journal.reader import JournalReader
from otel_llm_inference.journal.writer import JournalWriter

RING_BYTES = 2048
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
any_text = st.text(st.characters(), max_size=30)


@contextlib.contextmanager
def journal():
    with tempfile.TemporaryDirectory() as folder:
        writer = JournalWriter(Path(folder), layout.RING_OFFSET + RING_BYTES)
        with contextlib.closing(writer), contextlib.closing(JournalReader(writer.path)) as reader:
            yield writer, reader


def numbered(number, text=""):
    return RequestFinished("engine", text, "stop", number, 0)


@seeded
@given(st.lists(st.lists(any_text, min_size=1, max_size=40), max_size=8))
def test_a_reader_gets_the_newest_facts_in_order_and_counts_the_rest(bursts):
    with journal() as (writer, reader):
        for texts in bursts:
            written, gaps = [numbered(at, text) for at, text in enumerate(texts)], writer.gaps
            for fact in written:
                writer.append(fact)
            records, lost = reader.read()
            assert [record.fact for record in records] == written[lost:]
            assert lost < len(written)
            assert writer.gaps == gaps + bool(lost)


@seeded
@given(st.integers(0, RING_BYTES - 1), st.binary(min_size=1, max_size=20))
def test_damage_loses_only_the_records_that_it_touches(offset, junk):
    written = [numbered(at) for at in range(20)]
    with journal() as (writer, reader):
        for fact in written:
            writer.append(fact)
        with open(writer.path, "r+b") as file:
            file.seek(layout.RING_OFFSET + offset)
            file.write(junk)
        read = [record.fact for record in reader.read()[0]]
    assert read == [fact for fact in written if fact in read]
    assert len(read) >= len(written) - 2


@seeded
@given(st.lists(st.lists(any_text, min_size=1, max_size=5), min_size=1, max_size=3))
def test_facts_written_together_are_read_in_order_with_none_lost(groups):
    written = [[numbered(at, text) for at, text in enumerate(texts)] for texts in groups]
    with journal() as (writer, reader):
        for group in written:
            writer.append(group)
            records, lost = reader.read()
            assert ([record.fact for record in records], lost) == (group, 0)


def test_a_loss_is_counted_in_facts_however_they_were_written():
    with journal() as (writer, reader):
        for at in range(100):
            writer.append([numbered(at), numbered(at), numbered(at)])
        records, lost = reader.read()
    assert 0 < len(records) == 300 - lost < 300


def test_facts_that_are_too_large_together_are_written_one_by_one():
    written = [numbered(at, "x" * 300) for at in range(4)]
    with journal() as (writer, reader):
        writer.append(written)
        records, lost = reader.read()
    assert ([record.fact for record in records], lost) == (written, 0)


def test_a_huge_id_is_shortened_alike_alone_and_among_other_facts():
    id = "x" * 5000
    with journal() as (writer, reader):
        writer.append([RequestQueued("engine", id, "chat", 1, 1), numbered(1)])
        writer.append([numbered(2), numbered(3, id)])
        writer.append(numbered(4, id))
        ids = [record.fact.request for record in reader.read()[0]]
    assert ids == [ids[0], "", "", ids[0], ids[0]]
    assert ids[0].startswith("x" * 100)
    assert len(ids[0]) < 200


def test_lasting_facts_outlive_any_overrun():
    with journal() as (writer, reader):
        writer.append(HookChanged("hook", "active"))
        for at in range(500):
            writer.append(numbered(at))
        assert reader.read()[0][0].fact == HookChanged("hook", "active")


def test_a_fact_too_large_for_the_ring_is_counted_as_lost():
    with journal() as (writer, reader):
        writer.append(numbered(1, "x" * RING_BYTES))
        writer.append(numbered(2))
        records, lost = reader.read()
    assert ([record.fact for record in records], lost) == ([numbered(2)], 1)


def test_an_engines_own_kinds_of_number_and_text_are_written_as_plain_ones():
    class Count:
        def __index__(self):
            return 7

    class Name(str):
        pass

    with journal() as (writer, reader):
        for fact in numbered(Count()), numbered(1, Name("\u00e9")), numbered(1 << 127, "\ud800"), numbered(1 << 127):
            writer.append(fact)
        read = [record.fact for record in reader.read()[0]]
    assert read == [numbered(7), numbered(1, "\u00e9"), numbered(1 << 127, "\ud800"), numbered(1 << 127)]


def test_only_its_owner_can_read_a_journal():
    with journal() as (writer, _):
        assert stat.S_IMODE(writer.path.stat().st_mode) == 0o600
