"""No call's work grows with the blocks that are held, and the figures are right all the same."""

import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from vllm.v1.core.kv_cache_utils import KVCacheBlock

import otel_llm_inference
from engines.vllm import direct_count
from engines.vllm.cases import FULL, MAMBA, MIXED, Arrival, Case, cases, seeded
from engines.vllm.comparison import check_cache, check_counters
from engines.vllm.reporting import reporting
from engines.vllm.traffic import Traffic
from otel_llm_inference.blackbox import history
from otel_llm_inference.capture.scheduler import table_listing
from otel_llm_inference.engines.vllm.core import per_step
from otel_llm_inference.journal import layout, tail
from otel_llm_inference.patching import guard

pytestmark = pytest.mark.engine

PRODUCT = str(Path(otel_llm_inference.__file__).parent)
REQUESTS = 32


def decoding(blocks, windows=FULL):
    """Requests that hold this many blocks together, with half of each prompt shared."""
    half = blocks // REQUESTS * 4 // 2
    arrivals = [Arrival(common_tokens=half, own_tokens=half + at, max_tokens=400) for at in range(REQUESTS)]
    case = Case(arrivals, windows=windows, blocks=3 * blocks, longest=2 * half + 500, token_budget=2048)
    traffic = Traffic(case)
    calls = traffic.play()
    while not traffic.lives or not all(life.output_tokens for life in traffic.lives.values()):
        yield traffic, next(calls)
    while True:
        yield traffic, next(calls) and "decoding"


def started(calls, reporter):
    while (turn := next(calls))[1] != "decoding":
        reporter.read()
    reporter.read()
    return turn[0]


@pytest.fixture
def blocks_read(monkeypatch):
    """How often our Python has looked at a block. The extension looks only at those that were just freed."""
    reads, slot = Counter(), KVCacheBlock.block_id

    def read(block):
        reads["blocks"] += sys._getframe(1).f_code.co_filename.startswith(PRODUCT)
        return slot.__get__(block)

    return lambda: monkeypatch.setattr(KVCacheBlock, "block_id", property(read, slot.__set__)) or reads


@pytest.mark.parametrize("blocks", [4_000, 32_000])
def test_after_a_gap_each_call_does_a_bounded_part_of_the_work(blocks, blocks_read):
    """The larger pool's ids do not fit in the ring."""
    with reporting(ring_bytes=1 << 16) as reporter:
        traffic, header = started(calls := decoding(blocks), reporter), reporter.journal.header
        tables = traffic.scheduler.kv_cache_manager.coordinator.single_type_managers[0].req_to_blocks
        reporter.journal.ring.skip()
        reads, sizes, was_unknown = blocks_read(), [], False
        for _ in range(60):
            head, reads["blocks"] = header[layout.RING_HEAD_WORD], 0
            next(calls)
            sizes.append((reads["blocks"], header[layout.RING_HEAD_WORD] - head))
            reporter.read()
            was_unknown |= reporter.value("kv_cache.shared") is None
            if len(sizes) > 2:
                held = {("device", id): len(each) for id, each in tables.items()}
                assert reporter.series("kv_cache.request.usage", "tier", "request.id") == held | {
                    ("device", "other"): 0
                }
        most_read, most_written = map(max, zip(*sizes, strict=True))
        assert 0 < most_read <= 2 * table_listing.MAX_SLICE_IDS
        assert most_written < 16_000
        assert (reporter.journal.gaps, reporter.series("dropped", "dropped.reason")["overrun"]) == (1, 1)
        assert was_unknown
        assert all(shared for _, shared, _ in check_cache(traffic, reporter).values())


@pytest.mark.parametrize("windows", [FULL, MIXED], ids=str)
def test_no_step_is_lost_and_the_end_of_the_journal_has_the_counts(windows):
    with reporting(ring_bytes=1 << 16) as reporter:
        traffic = started(calls := decoding(32_000, windows), reporter)
        for _ in range(200):
            next(calls)
            reporter.read()
        assert reporter.journal.gaps == 0
        check_counters(traffic, reporter)
        live = check_cache(traffic, reporter)
        with reporter.journal.path.open("rb") as file:
            engine = history.of_engines([tail.read(file)], steps=1)[0].engine
        assert engine.has_had_gap
        assert {id: engine.row(id).device_blocks for id in live} == {id: each[0] for id, each in live.items()}


def test_a_recount_of_the_pool_is_spread_over_calls(blocks_read):
    with reporting() as reporter:
        traffic = started(calls := decoding(4_000), reporter)
        pool = per_step.watch_of(traffic.scheduler).cache.pool
        free = next(block for block in pool.blocks[::-1] if not block.ref_cnt)
        pool.is_cached[free.block_id], pool.cached = True, pool.cached + 1  # as a hook that is off can leave it
        guard.guard("vllm.pool.touch").state, reads = "failed", blocks_read()
        for _ in range(20):
            reads["blocks"] = 0
            next(calls)
            assert reads["blocks"] <= 2 * table_listing.MAX_SLICE_IDS
        guard.guard("vllm.pool.touch").state = "active"
        reporter.read()
        check_cache(traffic, reporter)


@pytest.mark.parametrize("connector", [None, "native", "foreign"])
def test_counts_are_exact_while_tables_are_given_by_size(connector, monkeypatch):
    """With limits this small, ordinary traffic slides, preempts and ends requests whose ids are still to come."""
    monkeypatch.setattr(table_listing, "MAX_SLICE_IDS", 2)
    monkeypatch.setattr(table_listing, "MAX_CHANGE_IDS", 3)
    reached = Counter()

    @seeded
    @given(
        cases(connector=[connector], windows=[FULL, MIXED] if connector else [FULL, MIXED, MAMBA], top_requests=[99])
    )
    def check(case):
        with reporting(case.top_requests, ring_bytes=1 << 13) as reporter:
            traffic = Traffic(case)
            for _ in traffic.play():
                reporter.read()
                tables = direct_count.tables(traffic.scheduler)
                held = {id: len(each) for id, each in tables.items() if traffic.lives[id].reason is None}
                series = reporter.series("kv_cache.request.usage", "tier", "request.id")
                assert {id: count for (tier, id), count in series.items() if tier == "device" and count} == held
                shared = reporter.value("kv_cache.shared")
                assert shared in (None, sum(map(direct_count.shared(tables).get, held)))
                reached["unknown" if shared is None else "shared" if shared else "none"] += 1
            check_cache(traffic, reporter)
            check_counters(traffic, reporter)

    check()
    assert min(reached["unknown"], reached["shared"]) > 10


def test_long_prompts_admitted_in_one_step_lose_no_step():
    """Each prompt's digests fit in the ring, and those of all of them do not."""
    arrivals = [Arrival(own_tokens=32_000, max_tokens=3) for _ in range(16)]
    with reporting(ring_bytes=1 << 20) as reporter:
        traffic = Traffic(Case(arrivals, blocks=130_000, longest=32_100, token_budget=520_000))
        for _ in traffic.play():
            reporter.read()
        assert reporter.journal.gaps == 0
        check_counters(traffic, reporter)
        misses = reporter.series("kv_cache.misses", "miss.cause")
        assert misses["new"] + misses["other"] == 16 * 32_000
        assert misses["new"] >= 32_000 <= misses["other"]
