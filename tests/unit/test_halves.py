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
