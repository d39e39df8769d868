"""Misses have the cause that the scene was built with, and projections come true on the real scheduler."""

import gzip
import re
from array import array
from random import Random

import pytest
from vllm.v1.request import RequestStatus

from engines.vllm import prefix_loads as loads
from engines.vllm.cases import MIXED, Arrival, Case
from engines.vllm.prefix_loads import BLOCK, Ask, serve, words
from engines.vllm.reporting import attributes, reporting
from engines.vllm.traffic import Traffic
from otel_llm_inference.blackbox import record
from otel_llm_inference.capture.scheduler import digests, samples
from otel_llm_inference.state.kv_cache.prefixes import cache, forgotten

pytestmark = pytest.mark.engine
A, B = words(Random(8), 100), words(Random(9), 200)


@pytest.mark.parametrize(("concurrency", "blocks", "in_flight"), [(1, 250, 1), (32, 800, 2)])
@pytest.mark.parametrize("load", [loads.cyclic, loads.shared_prefix, loads.multi_turn])
def test_a_larger_pool_gets_the_hits_that_were_projected(load, concurrency, blocks, in_flight):
    today = serve(load(), blocks, concurrency, steps_in_flight=in_flight)
    assert today.ours["kv_cache.hits"] == {"device": today.hits}
    assert sum(today.ours["kv_cache.misses"].values()) == today.tokens - today.hits
    assert today.ours["kv_cache.misses"]["other"] <= today.tokens / 1000
    assert today.ours["kv_cache.evictions"] == pytest.approx(today.evictions, rel=0.02)
    assert today.projected("unlimited") - today.projected("1") > 0.05
    for factor, times in ("2", 2), ("4", 4), ("unlimited", 50):
        then = serve(load(), blocks * times, concurrency, steps_in_flight=in_flight)
        assert today.projected(factor) == pytest.approx(then.hits / then.tokens, abs=0.02)


def test_past_its_memory_the_model_samples(monkeypatch):
    exact = serve(loads.shared_prefix(1000), 250, 1)
    monkeypatch.setattr(cache, "MAX_BLOCKS", 400)
    monkeypatch.setattr(forgotten, "MAX_KEPT", 3000)
    sampled = serve(loads.shared_prefix(1000), 250, 1)
    assert sum(sampled.ours["kv_cache.misses"].values()) == sampled.tokens - sampled.hits
    for factor in "2", "4", "8", "unlimited":
        assert sampled.projected(factor) == pytest.approx(exact.projected(factor), abs=0.06)


def misses(asks, blocks=100, concurrency=1, **case):
    return serve([Ask(prompt, 1) for prompt in asks], blocks, concurrency, longest=256, **case).misses


def test_causes_in_scenes_that_have_one_answer():
    assert misses([A, A]) == {"new": 96, "partial_block": 2 * 4}
    assert misses([A[:96], A[:96]]) == {"new": 96, "partial_block": BLOCK}
    # Of 17 usable blocks B takes 13, which leaves A the first 4 of its 6.
    assert misses([A, B, A], blocks=18) == {"new": 96 + 192, "partial_block": 4 + 8 + 4, "evicted": 2 * BLOCK}
    assert misses([A, A], prefix_caching=False) == {}


@pytest.mark.parametrize("blocks", [18, 100])
def test_no_pool_would_help_a_request_that_may_not_read_the_cache(blocks):
    found = serve([Ask(A, 1), Ask(B, 1), Ask(A, 1, prompt_logprobs=1), Ask(B[::-1], 1)], blocks, 1, longest=256)
    assert (found.ours["kv_cache.misses"]["other"], found.ours["kv_cache.misses"]["evicted"]) == (len(A), 0)
    assert set(found.ours["kv_cache.projected_hits"].values()) == {found.hits} == {0}
    assert found.ours["kv_cache.evictions"] == pytest.approx(found.evictions, abs=1)


def test_layers_of_several_kinds_get_no_curve():
    found = serve([Ask(prompt, 1) for prompt in (A, B, B[::-1], A)], 36, 1, longest=256, windows=MIXED)
    assert (found.ours["kv_cache.projected_hits"], found.ours["kv_cache.evictions"]) == ({}, None)
    assert found.ours["kv_cache.misses"]["evicted"] == 96 - found.hits > 0


def test_the_cpu_tiers_hits_are_told_apart():
    found = serve([Ask(prompt, 2) for prompt in (A, B, A)], 18, 1, longest=256, connector="native")
    assert found.ours["kv_cache.hits"] == {"device": 4 * BLOCK, "host": 2 * BLOCK}


def finish(traffic):
    while traffic.scheduler.has_requests():
        traffic.schedule()
        traffic.update()


def test_a_request_carries_its_own_split():
    with reporting() as reporter:
        traffic = Traffic(Case([], block_size=BLOCK, longest=256, token_budget=64))
        traffic.scheduler.scheduler_config.long_prefill_token_threshold = 32
        traffic.add("maker", B, Arrival())
        traffic.add("follower", B, Arrival())
        finish(traffic)
        traffic.scheduler.scheduler_config.long_prefill_token_threshold = 0
        assert traffic.scheduler.reset_prefix_cache()
        traffic.add("after-reset", B, Arrival())
        finish(traffic)
        traffic.add("aborted", A, Arrival())
        traffic.schedule(), traffic.update()
        traffic.scheduler.finish_requests(["aborted"], RequestStatus.FINISHED_ABORTED)
        traffic.add("retried", A, Arrival())
        finish(traffic)
        reporter.read()
        spans = {each["request.id"]: each for each in map(attributes, reporter.spans("request"))}
    split = {
        id: {key.rpartition(".")[2]: value for key, value in known.items() if "missed" in key}
        for id, known in spans.items()
    }
    assert split["follower"] == {"in_flight": 192 - 32, "partial_block": 8}
    assert split["after-reset"] == {"reset": 192, "partial_block": 8}
    assert split["retried"] == {"new": 96 - 64, "partial_block": 4}


def test_neither_a_hash_nor_the_key_is_in_the_journal_nor_a_digest_in_a_crash_record(tmp_path):
    with reporting(measures_fill=False) as reporter:
        traffic = Traffic(Case([], block_size=BLOCK, longest=256))
        traffic.add("first", A, Arrival(max_tokens=40))
        traffic.schedule(), traffic.update()
        traffic.add("second", B, Arrival(max_tokens=20))
        finish(traffic)
        journal = reporter.journal.path.read_bytes()
        kept = record.keep(record.tails_in(reporter.journal.path.parent), tmp_path, "crash", "a test")
    hashes = [each for life in traffic.lives.values() for each in life.request.block_hashes]
    ours = {str(each).encode() for each in digests.of_hashes(hashes)}
    assert len(ours) == 8 + 13
    ours |= {str(each).encode() for prompt in (A, B) for each in samples.of_prompt(array("i", prompt))}
    assert len(ours) > 8 + 13
    assert ours <= set(re.findall(rb"\d+", journal))
    assert not any(secret in journal or secret.hex().encode() in journal for secret in (*hashes, digests.KEY))
    [file] = kept.glob("*.gz")
    assert ours.isdisjoint(re.findall(rb"\d+", gzip.decompress(file.read_bytes())))
    [tail] = record.load(kept).journals
    assert not any(each.missing for each in tail.records)
    assert sum(type(event).__name__ == "RequestFinished" for each in tail.records for event in each.events) == 2
