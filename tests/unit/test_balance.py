"""Which queues count as imbalance, on a scripted clock."""

import pytest

from otel_llm_inference.journal import events
from support.folding import ENGINE, Fold

PEER = "peer"
RANK = events.EngineSeen(PEER, ENGINE, "toy", "1", "model", 1)
READY = events.EngineDescribed(PEER, "settings", {})


def queue_for(fold, seconds, meanwhile=lambda at: None):
    """One request waits behind four, which hold every slot. Returns its span."""
    holders = [f"holder-{at}" for at in range(4)]
    fold.feed(events.LimitsDescribed(ENGINE, 4, 1000))
    fold.arrive(*holders)
    fold.feed(events.RequestQueued(ENGINE, "late", "text_completion", 10, None), events.QueuesChanged(ENGINE, 4, 1))
    fold.wait(0)
    for at in range(seconds * 10):
        meanwhile(at / 10)
        fold.step(4, 0.1, joined=() if at else holders)
    fold.feed(events.RequestAdmitted(ENGINE, "late", fold.steps + 1, 0), events.QueuesChanged(ENGINE, 1, 0))
    fold.step(1, 0.1, joined=["late"], left=holders)
    fold.feed(events.RequestFinished(ENGINE, "late", "length", 1, 10))
    return fold.read().span("request", {"request.id": "late"})


def test_only_the_time_in_which_the_peer_had_room_counts():
    (fold := Fold()).feed(RANK, READY)
    span = queue_for(fold, 5, lambda at: fold.feed(events.QueuesChanged(PEER, 2 if at < 3 else 3, 0)))
    assert (span["imbalance.seconds"], span["imbalance.peer"]) == (pytest.approx(3), "rank 1")
    assert fold.read().total("request.waste_time", {"waste.kind": "imbalance"}) == pytest.approx(3)


WITHOUT_ROOM = {
    "it has a queue too": [RANK, events.QueuesChanged(PEER, 1, 1)],
    "one request fills its pool": [
        RANK,
        events.QueuesChanged(PEER, 1, 0),
        events.PoolChanged(PEER, "device", 9, 0, 1, 0),
    ],
    "it is still starting": [RANK],
    "it has ended": [RANK, READY, events.EngineDiscarded(PEER)],
    "it serves another model": [events.EngineSeen(PEER, ENGINE, "toy", "1", "other", 1), READY],
    "it only decodes": [RANK, events.EngineDescribed(PEER, "settings", {"kv_role": "kv_consumer"})],
    "it is a lane of the same engine": [events.EngineSeen(PEER, ENGINE, "toy", "1", "model"), READY],
    "it is an offline program's other engine": [events.EngineSeen(PEER, PEER, "toy", "1", "model"), READY],
}


@pytest.mark.parametrize("why", WITHOUT_ROOM)
def test_a_peer_has_no_room_if(why):
    (fold := Fold()).feed(*WITHOUT_ROOM[why])
    span = queue_for(fold, 2)
    assert span["request.time.queue.batch_slots"] == pytest.approx(2)
    assert span.get("imbalance.seconds") is None
    assert not fold.read().points("request.waste_time")


def test_a_servers_other_engine_is_a_peer():
    fold = Fold()
    fold.feed(events.EngineSeen(PEER, PEER, "toy", "1", "model"), READY)
    fold.feed(events.EngineDescribed(ENGINE, "server", {"front_end": "rust"}))
    assert queue_for(fold, 2)["imbalance.peer"] == "engine 1"
