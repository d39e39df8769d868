"""Continuous batching's prefix cache, which is emptied whole when blocks run short."""

from random import Random
from unittest.mock import patch

import pytest
from rig_transformers import VOCABULARY, batching, greedy, tiny_model
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from otel_llm_inference.capture.scheduler import samples

PAGE = 8


def serve(reporter, blocks):
    """Six system prompts in turn, one request at a time. The engine's own hits, and our telemetry."""
    draw, model = Random(0), tiny_model()
    systems = [[draw.randrange(3, VOCABULARY) for _ in range(4 * PAGE)] for _ in range(6)]
    manager = model.init_continuous_batching(greedy(2), batching(num_blocks=blocks, page_size=PAGE))
    search, hits = PagedAttentionCache.search_prefix_match, []
    with patch.object(
        PagedAttentionCache, "search_prefix_match", lambda *given: hits.append(search(*given)) or hits[-1]
    ):
        manager.start()
        for at in range(48):
            manager.add_request(systems[at % 6] + [draw.randrange(3, VOCABULARY) for _ in range(PAGE + 3)])
            assert manager.get_result(timeout=600).error is None
        manager.stop()
    return sum(hits), reporter.read()


def test_misses_have_their_cause_and_a_larger_pool_gets_what_was_projected(reporter):
    hits, seen = serve(reporter, 24)
    asked = 48 * (5 * PAGE + 3)
    misses = {point["miss.cause"]: point.value for point in seen.points("kv_cache.misses") if point.value}
    assert seen.total("kv_cache.hits") == hits
    assert misses == {"new": (6 * 4 + 48) * PAGE, "partial_block": 48 * 3, "evicted": 42 * 4 * PAGE - hits}
    curve = {point["capacity.factor"]: point.value / asked for point in seen.points("kv_cache.projected_hits")}
    assert curve["4"] > curve["2"] > curve["1"]
    for factor in 2, 4:
        assert curve[str(factor)] == pytest.approx(serve(reporter, 24 * factor)[0] / asked, abs=0.02)


def test_a_prompt_that_repeats_another_after_a_nonce_has_diverged(reporter, monkeypatch):
    draw = Random(1)
    monkeypatch.setattr(samples, "TABLES", draw.randbytes(len(samples.TABLES)))
    head, rest = (draw.choices(range(3, VOCABULARY), k=count) for count in (2 * PAGE, 480))
    manager = tiny_model().init_continuous_batching(greedy(1), batching(num_blocks=200, page_size=PAGE))
    manager.start()
    for nonce in [3], [4, 5]:
        manager.add_request(head + nonce + rest)
        assert manager.get_result(timeout=600).error is None
    manager.stop()
    seen = reporter.read()
    assert seen.total("kv_cache.misses", {"miss.cause": "diverged"}) == pytest.approx(len(rest), rel=0.2)
    assert [each.get("request.diverged.token") for each in seen.spans("request")] == [None, len(head)]
