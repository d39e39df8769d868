"""After every call into vLLM's real scheduler, our figures equal a direct count."""

from collections import Counter

import pytest
from hypothesis import given
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import RequestStatus

from engines.vllm.cases import FULL, MAMBA, MIXED, SLIDING, Arrival, Case, cases, seeded
from engines.vllm.comparison import check_cache, check_counters, check_traces
from engines.vllm.foreign_connector import ForeignConnector
from engines.vllm.made_up_worker import MadeUpWorker
from engines.vllm.reporting import attributes, reporting
from engines.vllm.traffic import Traffic
from otel_llm_inference.engines.vllm.kv_cache import cache

pytestmark = pytest.mark.engine

COMMON = {"chunked prefill", "n > 1", "abort", "sharing", "cached tokens", "two in flight", "reset"}
DECODING = COMMON | {"preemption", "resumed tokens", "recomputed tokens", "drafts", "ended by length", "ended by stop"}
OFFLOADING = DECODING | {"null blocks", "host copies", "copy under way", "host full", "store", "load"}
# Name -> the cases, and the situations that they must reach.
SCENARIOS = {
    "full attention": (cases(windows=[FULL]), DECODING | {"other", "reset while running"}),
    "windows": (cases(windows=[MIXED, SLIDING]), DECODING | {"null blocks", "reset while running"}),
    "mamba": (cases(windows=[MAMBA]), DECODING | {"null blocks"}),
    "pooling": (cases(pooling=[True], draft_tokens=[0]), COMMON | {"ended by stop"}),
    "native offload": (cases(connector=["native", "native in chunks"]), OFFLOADING),
    "simple offload": (
        cases(connector=["simple", "simple and lazy"], windows=[FULL, MIXED], prefix_caching=[True]),
        OFFLOADING,
    ),
    "unknown connector": (
        cases(connector=["foreign", "foreign and strict"], windows=[FULL, FULL, MIXED]),
        DECODING | {"retention", "failed load", "ended by error"},
    ),
}


def play_and_check(case, measures_fill=True):
    print(case)  # shown on a failure
    with reporting(case.top_requests, measures_fill=measures_fill) as reporter:
        traffic = Traffic(case)
        for _ in traffic.play():
            reporter.read()
            for id, blocks in check_cache(traffic, reporter).items():
                if blocks != traffic.lives[id].holdings[-1]:
                    traffic.lives[id].holdings.append(blocks)
            check_counters(traffic, reporter)
        check_traces(traffic, reporter)
    worker = traffic.worker
    return traffic.reached + Counter(
        {"store": worker.stored, "load": worker.loaded, "failed load": worker.failed_loads}
    )


@pytest.mark.parametrize("measures_fill", [True, False])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_figures_equal_a_direct_count(scenario, measures_fill):
    """Where the fill is due, no call takes the short way."""
    drawn, situations = SCENARIOS[scenario]
    reached = Counter()

    @seeded
    @given(drawn)
    def check(case):
        reached.update(play_and_check(case, measures_fill).keys())

    check()
    print(f"Cases that reached each situation: {dict(reached)}")
    assert situations - reached.keys() == set()


def test_a_manager_that_we_do_not_know_is_counted_exactly_too(monkeypatch):
    monkeypatch.setattr(cache, "_APPENDING", set())
    arrivals = [Arrival(turn, common_tokens=12, own_tokens=1 + turn, max_tokens=26, n=2) for turn in range(4)]
    assert {"preemption", "null blocks", "sharing"} <= play_and_check(Case(arrivals, (), MIXED, spare_blocks=0)).keys()


def test_a_load_that_fails_and_begins_again_within_one_step():
    """The request now finds its neighbour's prefix, though it is in no batch and the holders are as before."""
    arrivals = [Arrival(common_tokens=12, own_tokens=7, n=3), Arrival(common_tokens=12, own_tokens=2, max_tokens=8)]
    reached = sum((play_and_check(Case(arrivals, connector="foreign", seed=seed)) for seed in range(4)), Counter())
    assert reached["failed load"] > 0


@pytest.mark.parametrize("copy_delay", [0, 6])
def test_host_copies_that_one_request_has_dropped_are_gone_for_those_that_share_them(copy_delay):
    arrivals = [
        Arrival(common_tokens=16, max_tokens=12, drops_copies=True),
        Arrival(2, common_tokens=16, max_tokens=26),
    ]
    assert play_and_check(Case(arrivals, connector="native", copy_delay=copy_delay))["host copies"]


def test_a_preemption_for_a_failed_load_is_not_put_down_to_memory():
    """A connector that loads during the step tells of a failure when its request is already running."""
    with reporting() as reporter:
        traffic = Traffic(Case([Arrival()], connector="foreign", prefix_caching=False, spare_blocks=0))
        for id in "ahead", "spoiled":
            traffic.add(id, [5] * 12, Arrival(max_tokens=40))
        for step in range(40):
            traffic.schedule()
            if step == 1:
                [blocks] = traffic.scheduler.kv_cache_manager.get_block_ids("spoiled")
                traffic.results[-1].kv_connector_output = KVConnectorOutput(invalid_block_ids={blocks[0]})
            traffic.update()
        reporter.read()
        found = [attributes(span) for span in reporter.spans("preemption")]
        assert len(found) == len(traffic.lives["spoiled"].preemptions)
        assert [each["preemption.cause"] for each in found] == ["failed_load", "memory"]


def test_an_id_that_is_used_again_does_not_inherit_steps():
    with reporting() as reporter:
        traffic = Traffic(Case([Arrival()], token_budget=8))
        list(traffic.play())
        traffic.add("ahead", [5] * 20, Arrival())
        traffic.add("0_r0", [6], Arrival())
        traffic.schedule()
        traffic.scheduler.finish_requests(["0_r0"], RequestStatus.FINISHED_ABORTED)
        reporter.read()
        assert [attributes(span).get("request.last_step") for span in reporter.spans("request")] == [1, None]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "no KV connector is configured"),
        ({"connector": "foreign"}, "ForeignConnector is not one that we can read"),
        ({"connector": "simple", "prefix_caching": False}, "is off, since prefix caching is"),
    ],
)
def test_without_a_host_tier_the_start_up_trace_says_why(options, reason):
    with reporting() as reporter:
        Traffic(Case([Arrival()], **options))
        reporter.read()
        found = attributes(reporter.spans("scheduler.init")[-1])
        assert reason in found["kv_cache.host_tier.absent"]
        assert "kv_cache.host_blocks" not in found
        assert reporter.series("kv_cache.limit", "tier").keys() == {"device"}


@pytest.mark.parametrize("is_async", [False, True])
def test_tokens_that_are_loaded_beside_a_steady_batch_are_not_local_hits(monkeypatch, is_async):
    """With the asynchronous load, one request joins the batch in each step in which the next one takes its blocks."""
    monkeypatch.setattr(ForeignConnector, "get_num_new_matched_tokens", lambda *_: (4, is_async))
    if not is_async:
        monkeypatch.setattr(ForeignConnector, "update_state_after_alloc", lambda *_: None)
    monkeypatch.setattr(MadeUpWorker, "_transfer", lambda _, orders: KVConnectorOutput(orders.sends, {*orders.loads}))
    with reporting(measures_fill=False) as reporter:
        traffic = Traffic(Case([Arrival()], connector="foreign", block_size=4, copy_delay=0))
        for number in range(8):
            if number < 6:
                traffic.add(f"r{number}", [5 + number] * 12, Arrival(max_tokens=40))
            for call in traffic.schedule, traffic.update:
                call()
                reporter.read()
                check_cache(traffic, reporter)
        assert {source: count for source, count in reporter.series("kv_cache.hits", "hit.source").items() if count} == {
            "external": 6 * 4
        }
