"""Blame by call, by tenant and by priority, on a scripted scheduler whose steps take 20 ms."""

from collections import Counter
from random import Random

import pytest

from otel_llm_inference.journal import events
from otel_llm_inference.state.attribution import ledger, roster
from otel_llm_inference.state.attribution.blame import Blame
from otel_llm_inference.state.requests.culprit import QUEUEING, Culprit
from support.folding import ENGINE
from support.paced import Paced

SLOTS, STEP = 4, 0.02


class Queueing(Paced):
    """It admits requests in the order in which they were sent, and runs each for five steps."""

    def __init__(self, **settings):
        super().__init__()
        self.waiting, self._calls = [], 0
        self.feed(events.LimitsDescribed(ENGINE, SLOTS, 8192), events.EngineDescribed(ENGINE, "settings", settings))

    def send(self, response, sequences=1, tenant=None, priority=None, prompts=()):
        self._calls += 1
        receipt = self.now - self._calls
        for at in range(sequences):
            id = f"{response}-{self._calls}-{at}"
            self.feed(
                events.RequestReceived(ENGINE, id, response, receipt, None, preparation={"http": 0}, tenant=tenant)
            )
            self.feed(events.RequestQueued(ENGINE, id, "chat", prompts[at] if prompts else 10, None, priority=priority))
            self.waiting.append(id)

    def serve(self):
        while self.waiting:
            admitted, self.waiting = self.waiting[:SLOTS], self.waiting[SLOTS:]
            for id in admitted:
                self.admit(id)
            self.run(5)
            self.leave()
        self.seen = self.result()
        return self.seen.span("request", {"gen_ai.response.id": "victim"})


def about(seconds):
    return pytest.approx(seconds, abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_blame_equals_a_direct_count_however_much_has_been_forgotten(seed, monkeypatch):
    monkeypatch.setattr(ledger, "THIN_AFTER", 2)
    draw, blame, live, victims = Random(seed), Blame(QUEUEING), [], []
    books = roster.Roster([blame])
    for time in range(1, 600):
        tenant = draw.choice(["red", "green", "blue", "grey", None])
        call = books.join(None, str(time), None, tenant)
        call.live = call.sequences = draw.choice([1, 1, 3])
        live += [Culprit(f"{time}-{at}", call) for at in range(call.sequences)]
        if draw.random() < 0.05:
            victims.append((blame.mark(), time, Counter(), Counter()))
        weights = {each: draw.randint(1, 1000) for each in live}
        blame.charge(weights, amount := draw.uniform(1e3, 1e6), 1)
        for *_, by_call, by_tenant in victims:
            for each, weight in weights.items():
                by_call[each.call] += amount * weight / sum(weights.values())
                by_tenant[each.call.tenant] += amount * weight / sum(weights.values())
        while len(live) > draw.randint(0, 6):
            books.leave(live.pop(draw.randrange(len(live))).call, time + 0.5)
    assert len(blame.calls._retired) < 100
    for mark, start, by_call, by_tenant in victims:
        shares, whole = blame.since(mark, start, books.join(None, "victim", None, None)), by_call.total()
        assert shares.calls == [(each, pytest.approx(amount / whole)) for each, amount in by_call.most_common(3)]
        assert dict(shares.tenants) == pytest.approx({each: it / whole for each, it in by_tenant.items() if each})


@pytest.mark.parametrize("seed", range(3))
def test_a_large_batch_has_few_contenders_and_its_victims_name_the_right_ones(seed):
    """Each prefill takes one step or two, and a few come again long afterwards, as after a preemption."""
    draw, blame, live, unfinished, victims = Random(seed), Blame(QUEUEING), [], [], []
    books = roster.Roster([blame])
    for time in range(1, 200):
        new = [Culprit("", books.join(None, f"{time}-{at}", None, None)) for at in range(16)]
        victims += [(blame.mark(), time, Counter())] if time % 9 == 0 else []
        weights = {each: draw.uniform(1, 1000) for each in (*new, *unfinished, *draw.sample(live, bool(live)))}
        blame.charge(weights, sum(weights.values()), 1)
        for *_, by_call in victims:
            by_call.update({each.call: weight for each, weight in weights.items()})
        live, unfinished = live + unfinished + new[1:], new[:1]
        while len(live) > 1024:
            books.leave(live.pop(draw.randrange(len(live))).call, time + 0.5)
        for mark, start, by_call in draw.sample(victims, min(2, len(victims))):
            named = blame.since(mark, start, books.join(None, "victim", None, None)).calls
            assert named == [(each, pytest.approx(it / by_call.total())) for each, it in by_call.most_common(3)]
    assert len(blame.calls.charged) > 1024
    assert len(blame.calls._contenders) + len(blame.calls._retired) < 200


def test_a_request_that_ends_during_the_victims_first_step_is_not_blamed_for_its_own_earlier_prefill():
    """With asynchronous scheduling, that step has started by the time that the scheduler hears of the end."""
    engine = Paced()
    engine.join("bystander")
    engine.run(20)
    engine.join("innocent", 4000)
    engine.run(seconds=0.32, prefills={"innocent": 4000})
    engine.run(5)
    engine.join("victim")
    first_step = engine.launch(0.001, prefills={"victim": 10})
    engine.leave("innocent")
    engine.wait(0.019)
    engine.pick_up(first_step)
    engine.join("guilty", 400)
    engine.run(seconds=0.06, prefills={"guilty": 400})
    engine.run(5)
    span = engine.result().span("request", {"request.id": "victim"})
    assert (span["request.delayed_by.ids"], span["request.delayed_by.seconds"]) == (["guilty"], [about(0.04)])


def test_a_call_of_many_inputs_is_one_culprit_named_by_its_longest_prompt():
    engine = Queueing()
    engine.send("big", 64, "whales", prompts=[10] * 40 + [500] + [10] * 23)
    engine.send("victim", tenant="mice")
    span = engine.serve()
    assert [span[f"request.delayed_by.{each}"] for each in ("ids", "response_ids", "sequences", "seconds")] == [
        ["big-1-40"],
        ["big"],
        [64],
        [about(16 * 5 * STEP)],
    ]
    assert span["request.explanation"].endswith(
        "batch. big (a call of 64 sequences, tenant whales) held the slots, which cost it 1.6 s."
    )


def test_the_sequences_of_a_call_blame_no_other_for_their_wait_behind_each_other():
    engine = Queueing()
    engine.send("victim", tenant="whales")
    engine.send("big", 63, "whales")
    engine.serve()
    last = engine.seen.span("request", {"request.id": "big-2-62"})
    assert (last["request.delayed_by.ids"], last["request.delayed_by.seconds"]) == (["victim-1-0"], [about(0.1 / 4)])
    assert last["request.delayed_by_tenant.seconds"] == [about(0.1 / 4)]
    assert last["request.own_call_seconds"] == about(15 * 5 * STEP - 0.1 / 4)


def test_calls_that_repeat_a_response_id_are_not_one_call():
    engine = Queueing()
    for _ in range(SLOTS):
        engine.send("same")
    engine.send("victim")
    span = engine.serve()
    assert (span["request.delayed_by.seconds"], span.get("request.delayed_by.sequences")) == ([about(0.025)] * 3, None)


def test_a_flood_of_small_requests_adds_up_among_very_many_tenants():
    engine = Queueing()
    for at in range(1200):
        engine.send(f"small-{at}", tenant="ants" if at < 600 and at % 4 else f"user-{at}")
    engine.send("victim", tenant="mice")
    span = engine.serve()
    first = [span[f"request.delayed_by_tenant.{each}"][0] for each in ("names", "parts", "seconds")]
    assert first == ["ants", "queue.batch_slots", about(450 * 5 * STEP / SLOTS)]
    assert "batch. Requests of tenant ants held the slots, which cost it 11." in span["request.explanation"]
    books = engine.exporter.launch.engines[ENGINE].attribution._roster
    assert (books._calls, len(books._tenants)) == ({}, roster.MAX_IDLE_TENANTS)


def test_the_delay_caused_is_all_that_was_suffered_and_not_only_what_victims_name():
    engine = Queueing()
    for at in range(40):
        engine.send(f"small-{at}", tenant="ants")
    engine.send("victim", tenant="mice")
    engine.serve()
    waited = 5 * STEP * (SLOTS * sum(range(10)) + 10)
    assert sum(each.get("request.caused.queueing", 0) for each in engine.seen.spans("request")) == about(waited)
    assert engine.seen.total("tenant.time_caused", {"tenant": "ants", "delay.kind": "queueing"}) == about(waited)


VLLM, SGLANG = {"policy": "priority"}, {"enable_priority_scheduling": True}


@pytest.mark.parametrize(
    ("settings", "holders", "own", "rounds"),
    [
        (VLLM, [5] * 4, None, 1),
        (VLLM, [None] * 4, -1, 1),
        (VLLM, [5, 5, 5, 1], 1, 0),
        (VLLM, [1] * 4, 5, 0),
        (VLLM, [9] * 4 + [-9] * 4 + [3] * 4, 1, 2),
        ({"policy": "fcfs"}, [5] * 4, 1, 0),
        (SGLANG, [1, 1, 1, None], 5, 1),
        (SGLANG, [5] * 4, 1, 0),
        (SGLANG | {"schedule_low_priority_values_first": True}, [5] * 4, 1, 1),
    ],
)
def test_it_is_said_for_how_long_lower_priorities_held_every_slot(settings, holders, own, rounds):
    engine = Queueing(**settings)
    for priority in holders:
        engine.send("holder", priority=priority)
    engine.send("victim", priority=own)
    span = engine.serve()
    assert span.get("request.lower_priority_seconds", 0) == about(rounds * 5 * STEP)
    assert ("lower priority held every slot" in span["request.explanation"]) == bool(rounds)
