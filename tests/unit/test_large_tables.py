"""Long block tables. An engine on the public API holds more blocks than its journal has room to name."""

from functools import partial
from random import Random

import pytest

from otel_llm_inference import Engine, launch
from otel_llm_inference.blackbox import history
from otel_llm_inference.capture.scheduler import scheduling
from otel_llm_inference.capture.scheduler.table_listing import MAX_END_IDS, TableChanges, changed_tables
from otel_llm_inference.journal import events, layout, tail
from otel_llm_inference.native import choose
from otel_llm_inference.settings import Settings
from support.in_memory import InMemoryReporter, journal_here

SHARED, OWN = 30_000, 40_000
A, B = [*range(SHARED + OWN)], [*range(SHARED), *range(100_000, 100_000 + OWN + 1)]


@pytest.fixture
def journal():
    with journal_here(Settings(), ring_bytes=1 << 16) as writer:
        yield writer


class Reporter(InMemoryReporter):
    def __init__(self, journal):
        super().__init__(Settings(), journal.path.parent)

    def figures(self):
        """The blocks of each request, the active ones, and the shared ones if they are known."""
        self.follower.poll(hold_back=0)
        values = {each.name.removeprefix("llm_inference."): series for each, series in self.store.snapshot().items()}

        def those(name, *wanted):
            return [value for labels, value in values.get(name, {}).items() if {*wanted} <= {*dict(labels).values()}]

        self.moved = those("kv_cache.io", "to_host") + those("kv_cache.io", "to_device")
        held = [sum(those("kv_cache.request.usage", "device", id)) for id in "ab"]
        return held, sum(those("kv_cache.usage", "device", "active")), those("kv_cache.shared")


def started():
    engine = Engine("toy", model="m")
    engine.set_kv_cache(blocks=200_000, block_size=4, block_bytes=1, host_blocks=100_000)
    for id, blocks in ("a", A), ("b", B):
        engine.add_request(id, prompt_tokens=4)
        engine.set_blocks(id, device=blocks)
    with engine.step(prefill={"a": 4, "b": 4}):
        pass
    return engine


def decode(engine, journal, steps, reporter=None):
    for _ in range(steps):
        head = journal.header[layout.RING_HEAD_WORD]
        with engine.step(decode=["a", "b"]):
            pass
        assert journal.header[layout.RING_HEAD_WORD] - head < 10_000
        if reporter:
            reporter.follower.poll(hold_back=0)


def test_counts_are_right_at_once_and_sharing_follows(journal):
    engine, reporter = started(), Reporter(journal)
    assert reporter.figures() == ([len(A), len(B)], len({*A, *B}), [])
    decode(engine, journal, 140, reporter)
    assert reporter.figures() == ([len(A), len(B)], len({*A, *B}), [2 * SHARED])
    assert journal.gaps == 0
    reporter.follower.finish()


def test_a_new_reporter_and_the_black_box_have_the_counts(journal):
    decode(engine := started(), journal, 1000)
    with journal.path.open("rb") as file:
        past = history.of_engines([tail.read(file)], steps=1)[0].engine
    assert [past.row(id).device_blocks for id in "ab"] == [len(A), len(B)]
    assert past.cache.pools["device"].active == len({*A, *B})
    reporter = Reporter(journal)
    assert reporter.figures() == ([len(A), len(B)], len({*A, *B}), [])
    decode(engine, journal, 140, reporter)
    assert reporter.figures() == ([len(A), len(B)], len({*A, *B}), [2 * SHARED])
    assert journal.gaps == 1
    reporter.follower.finish()


def test_a_long_table_that_is_swapped_is_counted(journal):
    engine, reporter = started(), Reporter(journal)
    engine.preempt_request("a", swap=True)
    engine.set_blocks("a", host=A)
    assert (reporter.figures()[:2], reporter.moved) == (([0, len(B)], len(B)), [len(A), 0])
    engine.set_blocks("a", device=A)
    assert (reporter.figures()[:2], reporter.moved) == (([len(A), len(B)], len({*A, *B})), [len(A), len(A)])
    reporter.follower.finish()


def test_a_queue_too_long_for_a_snapshot_is_named_once_it_has_shrunk(journal, monkeypatch):
    recorder, snapshots = scheduling.SchedulerRecorder("engine"), []
    monkeypatch.setattr(launch, "record_snapshot", lambda snapshot: snapshots.append(snapshot))
    journal.header[layout.GAPS_WORD] += 1
    for live in scheduling.MAX_LIVE_IDS + 1, 2, 2:
        recorder.live = live
        recorder.snapshot({*map(str, range(live))}, {}, events.BlocksChanged("engine"))
    assert [each.live and sorted(each.live) for each in snapshots] == [None, ["0", "1"], None]


def test_finding_a_change_looks_only_at_the_end_of_a_table():
    class Table(list):
        copied = 0

        def __getitem__(self, span):
            Table.copied += len(found := super().__getitem__(span))
            return found

    tables = {"a": (table := Table(range(100_000)))}
    find = partial(TableChanges().find, settled=lambda key, start: len(tables[key]) - 1)
    assert find(tables) == {"a": None}
    assert find(tables) == {}
    table.append(-1)
    assert find(tables) == {"a": [-1]}
    table[-1] = -2
    assert find(tables) == {"a": None}
    del table[10:]
    assert find(tables) == {"a": None}
    tables["a"] = Table([7, *range(1, 10)])
    assert find(tables) == {"a": None}
    assert find({}) == {"a": None}
    assert Table.copied < 40


def test_a_growing_table_keeps_a_short_end_and_the_extension_finds_the_same_changes():
    random, changes, tables, seen = Random(0), TableChanges(), {}, {}
    for _ in range(3000):
        key, block = random.randrange(6), random.randrange(1000, 1003)
        table, choice = tables.setdefault(key, []), random.random()
        if choice < 0.8:
            table.append(block)
        elif choice < 0.96:
            table[-1:] = [block] if choice < 0.92 else []
        elif choice < 0.98:
            tables[key] = table[:]
        else:
            del tables[key]
        assert choose(changed_tables)(tables, changes._copies) == changed_tables(tables, changes._copies)
        for key, gained in changes.find(tables, lambda key, start: len(tables[key]) - 1).items():
            seen[key] = tables.get(key, [])[:] if gained is None else seen[key] + gained
        assert all(seen[key] == tables.get(key, []) for key in seen)
        assert all(len(end) <= MAX_END_IDS for *_, end in changes._copies.values())
