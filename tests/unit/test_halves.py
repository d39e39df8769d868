"""A prefill node's leases, on scripted events. tests/extended has two real engines."""

import pytest

from otel_llm_inference.journal import events
from support.folding import ENGINE
from support.paced import Paced


@pytest.mark.parametrize(("held", "is_renewed", "leaks"), [(29, False, 0), (45, True, 0), (45, False, 2)])
def test_blocks_are_a_leak_only_past_their_lease(held, is_renewed, leaks):
    engine = Paced()
    engine.join("first")
    engine.feed(events.RequestSplit(ENGINE, "first", "prefill", "first", 30.0))
    engine.feed(
        events.BlocksChanged(ENGINE, counts={"first": (7, 0, 0)}), events.PoolChanged(ENGINE, "device", 7, 0, 9, 0)
    )
    engine.run(prefills={"first": 10})
    engine.leave()
    engine.wait(28)
    if is_renewed:
        engine.feed(events.LeasesRenewed(ENGINE, {"first": 20.0}))
    engine.wait(held - 28)
    assert engine.read().total("kv_cache.retained.age") == (15 if leaks else 0)
    engine.feed(events.BlocksChanged(ENGINE, counts={"first": (0, 0, 0)}))
    seen = engine.read()
    lease = seen.span("request.kv_lease")
    assert (lease.seconds, lease["kv_cache.blocks"], lease["kv_cache.lease_expired"]) == (held, 7, bool(leaks))
    assert len(seen.spans("kv_cache.retained")) == leaks
    assert (seen.total("tokens", {"token.type": "output"}), seen.points("gen_ai.server.request.duration")) == (0, [])


def starved_by_a_lease():
    engine = Paced()
    engine.feed(events.EngineDescribed(ENGINE, "layout", {"block_size": 16, "groups": 1}))
    engine.feed(events.LimitsDescribed(ENGINE, 8, 2048))
    engine.join("first", prompt=112)
    engine.feed(events.RequestSplit(ENGINE, "first", "prefill", "first", 40.0))
    engine.feed(
        events.BlocksChanged(ENGINE, counts={"first": (7, 0, 0)}), events.PoolChanged(ENGINE, "device", 7, 0, 1, 0)
    )
    engine.run(prefills={"first": 112})
    engine.leave()
    engine.feed(events.RequestReceived(ENGINE, "next", "next", engine.now, None))
    engine.feed(events.RequestQueued(ENGINE, "next", "text_completion", 32, None), events.QueuesChanged(ENGINE, 0, 1))
    engine.feed(events.NothingScheduled(ENGINE))
    engine.wait(40)
    engine.feed(
        events.BlocksChanged(ENGINE, counts={"first": (0, 0, 0)}), events.PoolChanged(ENGINE, "device", 0, 0, 8, 0)
    )
    engine.admit("next")
    engine.run(prefills={"next": 32})
    return engine.result()


def test_a_wait_for_leased_blocks_is_the_holders_doing_and_no_work_of_the_hosts():
    seen = starved_by_a_lease()
    victim = seen.span("request", {"request.id": "next"})
    assert victim["request.time.queue.kv_blocks"] == pytest.approx(40)
    assert (victim["request.delayed_by.ids"], victim["request.delayed_by.seconds"]) == (["first"], [pytest.approx(40)])
    assert seen.span("stall", {"stall.recovered": False})["stall.blocks_retained"] == 7
    assert seen.total("kv_cache.expired_leases") == 1
    assert seen.total("engine.time", {"engine.activity": "idle"}) > 40
    assert seen.total("engine.time", {"engine.activity": "other"}) < 0.1
