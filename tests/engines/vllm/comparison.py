"""Holds what the product exports against the direct counts."""

from collections import Counter

import pytest

from engines.vllm import direct_count
from engines.vllm.direct_count import STATES
from engines.vllm.reporting import attributes


def check_cache(traffic, reporter):
    """Return each live request's device, shared and host blocks."""
    scheduler, host, reached = traffic.scheduler, traffic.host, traffic.reached
    held = direct_count.tables(scheduler)
    shared = direct_count.shared(held)
    live = {
        id: (len(held.get(id, ())), shared.get(id, 0), host.copies(life.request) if host and life.steps else 0)
        for id, life in traffic.lives.items()
        if life.reason is None
    }
    pools = {"device": direct_count.pool_states(scheduler.kv_cache_manager.block_pool)}
    if host:
        pools["host"] = host.states(life.request for life in traffic.lives.values())
    usage = {(tier, state): pool[state] for tier, pool in pools.items() for state in STATES}
    assert reporter.series("kv_cache.usage", "tier", "kv_cache.state") == usage
    assert reporter.series("kv_cache.limit", "tier") == {tier: pool.total() for tier, pool in pools.items()}
    has_token_slots = held and "mamba" not in traffic.case.windows
    assert not reporter.measures_fill or reporter.series("kv_cache.fill", "tier") == (
        {"device": pytest.approx(direct_count.fill(held))} if has_token_slots else {}
    )
    assert reporter.value("kv_cache.shared") == sum(shared for _, shared, _ in live.values())
    retained = sum(len(blocks) for id, blocks in held.items() if id not in live)
    assert reporter.value("kv_cache.retained") == retained
    moved = {"to_host": traffic.worker.stored, "to_device": traffic.worker.loaded}
    assert reporter.series("kv_cache.io", "direction") == (moved if host else {})
    running = len(scheduler.running)
    assert reporter.series("request.active", "request.state") == {"running": running, "waiting": len(live) - running}
    _check_holders(traffic, reporter, live, pools)

    tables = [manager.req_to_blocks for manager in scheduler.kv_cache_manager.coordinator.single_type_managers]
    reached["null blocks"] += any(blocks[0].is_null for table in tables for blocks in table.values() if blocks)
    reached["sharing"] += any(shared.values())
    reached["retention"] += retained > 0
    reached["host copies"] += any(copies for *_, copies in live.values())
    reached["copy under way"] += usage.get(("host", "active"), 0) > 0
    reached["host full"] += usage.get(("host", "free")) == 0
    return live


def _check_holders(traffic, reporter, live, tiers):
    series = reporter.series("kv_cache.request.usage", "tier", "request.id")
    sizes = {id: device + host for id, (device, _, host) in live.items() if device or host}
    named = {id for _, id in series} - {"other"}
    assert named <= sizes.keys()
    largest = sorted(sizes.values(), reverse=True)[: traffic.case.top_requests]
    assert sorted((sizes[id] for id in named), reverse=True) == largest
    expected = {}
    for tier in tiers:
        blocks = {id: device if tier == "device" else host for id, (device, _, host) in live.items()}
        expected |= {(tier, id): blocks[id] for id in named}
        expected[tier, "other"] = sum(count for id, count in blocks.items() if id not in named)
    assert series == expected
    traffic.reached["other"] += bool(named and expected["device", "other"])


def check_counters(traffic, reporter):
    tokens = Counter()
    for life in traffic.lives.values():
        tokens.update(output=life.output_tokens, recomputed=life.recomputed)
        if life.hits:
            tokens.update(input=life.request.num_prompt_tokens, cached=life.hits[0], resumed=sum(life.hits[1:]))
    assert Counter(reporter.series("tokens", "token.type")) == tokens
    if traffic.case.prefix_caching:
        assert sum(reporter.series("kv_cache.hits", "hit.source").values()) == tokens["cached"]
        assert sum(reporter.series("kv_cache.misses", "miss.cause").values()) == tokens["input"] - tokens["cached"]
        curve = list(reporter.series("kv_cache.projected_hits", "capacity.factor").values())
        assert curve == sorted(curve)
        assert max(curve, default=0) <= tokens["input"]
    assert Counter(reporter.series("step.tokens", "phase")) == traffic.step_tokens
    batches = reporter.value("step.requests")
    steps = (sum(batches.counts), batches.total) if batches else (0, 0)
    assert steps == (len(traffic.batch_sizes), sum(traffic.batch_sizes))
    preemptions = sum(life.request.num_preemptions for life in traffic.lives.values())
    assert reporter.series("preemptions", "preemption.mode") == {"recompute": preemptions}
    assert len(reporter.spans("request")) == sum(life.reason is not None for life in traffic.lives.values())
    traffic.reached.update({f"{kind} tokens": count for kind, count in tokens.items()})


def check_traces(traffic, reporter):
    spans = {attributes(span)["request.id"]: span for span in reporter.spans("request")}
    assert spans.keys() == traffic.lives.keys()
    for id, life in traffic.lives.items():
        found = attributes(spans[id])
        parts = sum(seconds for key, seconds in found.items() if key.startswith("request.time."))
        assert abs(parts - (spans[id].end_time - spans[id].start_time) / 1e9) < 1e-4
        device, shared, host = map(max, zip(*life.holdings, strict=True))
        expected = {
            "request.device_blocks.peak": device,
            "request.shared_blocks.peak": shared,
            "request.host_blocks.peak": host if traffic.host else None,
            "request.preemptions": life.request.num_preemptions,
            "request.resume_cached_tokens": sum(life.hits[1:]),
            "request.recomputed_tokens": life.recomputed,
            "request.first_step": min(life.steps, default=None),
            "request.last_step": max(life.steps, default=None),
            "request.incomplete": None,
            "gen_ai.usage.cache_read.input_tokens": sum(life.hits[:1]),
            "gen_ai.usage.input_tokens": life.request.num_prompt_tokens,
            "gen_ai.usage.output_tokens": life.output_tokens,
            "gen_ai.response.finish_reasons": (life.reason,),
            "gen_ai.operation.name": "embeddings" if traffic.case.pooling else "text_completion",
        }
        assert {key: found.get(key) for key in expected} == expected, id
        _check_timeline(life, found)
        stretches = [span for span in reporter.spans("request.preempted") if span.parent == spans[id].context]
        for stretch, (step, tokens, sizes) in zip(map(attributes, stretches), life.preemptions, strict=True):
            assert (stretch["step.number"], stretch["preemption.tokens_lost"]) == (step, tokens)
            assert stretch["preemption.blocks_released"] == sizes[id]
            assert stretch["preemption.largest_holder.blocks"] == max(sizes.values())
            assert sizes[stretch["preemption.largest_holder.id"]] == max(sizes.values())


def _check_timeline(life, found):
    """Its points are holdings that the request really had, in their order; with few changes, all of them."""
    device, shared = (found.get(f"request.timeline.{kind}_blocks", ()) for kind in ("device", "shared"))
    host = found.get("request.timeline.host_blocks", [0] * len(device))
    points = list(zip(device, shared, host, strict=True))
    changes = life.holdings[1:]
    if len(changes) < 40:
        assert points[: len(changes)] == changes
        assert len(points) <= len(changes) + 1  # what it is left with at its end
    else:
        remaining = iter(changes)
        assert all(point in remaining for point in points[:-1])
