"""What a replay needs of each request is on its span, as vLLM's real scheduler had it."""

from random import Random

import pytest

from engines.vllm.cases import MIXED, SLIDING, Arrival, Case
from engines.vllm.prefix_loads import BLOCK, words
from engines.vllm.reporting import attributes, reporting
from engines.vllm.traffic import Traffic
from support.prefixes import in_common

pytestmark = pytest.mark.engine


def spans_of(reporter):
    reporter.read()
    return {each["request.id"]: each for each in map(attributes, reporter.spans("request"))}


def whole_blocks(tokens):
    return tokens // BLOCK * BLOCK


@pytest.mark.parametrize(("blocks", "at_once", "in_flight"), [(40, 1, 1), (40, 6, 2), (5000, 6, 2)])
def test_a_prompt_names_its_longest_match_even_if_that_was_evicted(blocks, at_once, in_flight):
    draw = Random(5)
    histories = [*(words(draw, 70) for _ in range(3))] * 4
    expected, known = {}, {}  # the tokens that each request has computed, or is going to
    with reporting(ring_bytes=1 << 22, measures_fill=False) as reporter:
        case = Case([], block_size=BLOCK, blocks=blocks, longest=600, token_budget=64, steps_in_flight=in_flight)
        traffic = Traffic(case)
        for _ in range(36 // at_once):
            turns = {}
            for chat in draw.sample(range(len(histories)), at_once):
                id, prompt = f"r{len(traffic.lives)}", histories[chat] + words(draw, draw.randint(5, 40))
                expected[id] = max((whole_blocks(in_common(prompt, it)) for it in known.values()), default=0)
                known[id], turns[id] = prompt, chat
                traffic.add(id, list(prompt), Arrival(max_tokens=draw.randint(10, 40)))
            while traffic.scheduler.has_requests():
                traffic.schedule()
                if len(traffic.results) == in_flight:
                    traffic.update()
            while traffic.results:
                traffic.update()
            for id, chat in turns.items():
                histories[chat] = [*traffic.lives[id].request.all_token_ids]
                known[id] = histories[chat][:-1]  # the last token is never computed
        spans = spans_of(reporter)
    assert {id: each["request.shared_prefix.tokens"] for id, each in spans.items()} == expected
    for id, tokens in expected.items():
        named = spans[id].get("request.shared_prefix.id")
        assert named != id
        assert in_common(known[id], known.get(named, [])) >= tokens
    hits = sum(each.hits[0] for each in traffic.lives.values())
    assert (hits < sum(expected.values()) * 0.8) == (blocks == 40)


def played(case):
    with reporting(measures_fill=False) as reporter:
        traffic = Traffic(case)
        for _ in traffic.play():
            pass
        return traffic, spans_of(reporter)


def test_priorities_are_recorded_at_an_idle_engine_and_at_a_busy_one():
    given = [7, 0, -3, 0, 1 << 70]
    arrivals = [Arrival(turn=2 * at, max_tokens=30, priority=each) for at, each in enumerate(given)]
    _, spans = played(Case(arrivals, policy="priority"))
    assert [spans[f"0_r{at}"].get("request.priority") for at in range(5)] == [7, None, -3, None, (1 << 63) - 1]


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("drafts", [0, 3])
def test_the_steps_that_drafts_saved_are_those_that_the_scheduler_saved(drafts, in_flight, monkeypatch):
    accepted, update = {}, Traffic.update

    def counting(traffic):
        before = {id: each.output_tokens for id, each in traffic.lives.items()}
        update(traffic)
        for id, each in traffic.lives.items():
            accepted[id] = accepted.get(id, 0) + max(0, each.output_tokens - before[id] - 1)

    monkeypatch.setattr(Traffic, "update", counting)
    arrivals = [Arrival(turn=at, own_tokens=5 + at, max_tokens=20 + at) for at in range(12)]
    case = Case(arrivals, spare_blocks=8, token_budget=16, draft_tokens=drafts, steps_in_flight=in_flight)
    traffic, spans = played(case)
    outputs = {id: each["gen_ai.usage.output_tokens"] for id, each in spans.items()}
    assert {id: outputs[id] - each.get("request.output_steps", outputs[id]) for id, each in spans.items()} == accepted
    assert traffic.reached["preemption"]
    assert any(accepted.values()) == bool(drafts)


@pytest.mark.parametrize("windows", [(None, None), SLIDING, MIXED, (None, "mamba")])
def test_a_cache_that_does_not_keep_every_token_is_marked(windows):
    with reporting() as reporter:
        Traffic(Case([], windows=windows))
        reporter.read()
        (built,) = reporter.spans("scheduler.init")
    assert attributes(built).get("kv_cache.hybrid", False) == any(windows)
