"""On vLLM's real scheduler: each cause is found where a scene has it, and its fix wins what we said it would."""

from random import Random

import pytest

from engines.vllm import prefix_loads as loads
from engines.vllm import schedulers
from engines.vllm.cases import MAMBA, MIXED, Arrival, Case
from engines.vllm.prefix_loads import BLOCK, Ask, serve, words
from engines.vllm.reporting import reporting
from engines.vllm.traffic import Traffic
from otel_llm_inference.report.analysis.findings.prefixes import prefix_misses

pytestmark = pytest.mark.engine
ROOMY = 4000  # blocks
UNAVOIDABLE = {"new", "partial_block"}


def agent(longest_nonce, is_moved=False):
    """One growing conversation, with a nonce at token 40 or else at its end."""
    draw = Random(1)
    head, rest = words(draw, 40), words(draw, 1200)
    for _ in range(12):
        rest, nonce = rest + words(draw, 40), words(draw, draw.randint(4, longest_nonce))
        yield Ask(head + rest + nonce if is_moved else head + nonce + rest, 2)


@pytest.mark.parametrize(("longest_nonce", "concurrency"), [(4, 1), (30, 1), (30, 4)])
def test_moving_a_nonce_wins_what_had_diverged(longest_nonce, concurrency):
    today, then = (serve(agent(longest_nonce, is_moved), ROOMY, concurrency) for is_moved in (False, True))
    assert sum(today.misses.values()) == today.tokens - today.hits
    assert today.hits + today.misses["diverged"] == pytest.approx(then.hits, abs=0.03 * today.tokens)
    places = {each["request.diverged.token"] for each in today.requests if "request.diverged.token" in each}
    assert places == {40 // BLOCK * BLOCK}
    assert (today.finding.severity, today.finding.count) == ("warning", today.misses["diverged"])
    assert "about token 32" in " ".join(today.finding.evidence)
    assert (then.misses.keys(), then.finding) == (UNAVOIDABLE, None)


def unrelated():
    draw = Random(2)
    system, turn, end = words(draw, 300), words(draw, 12), words(draw, 60)
    documents = [words(draw, 300) for _ in range(30)]
    return {
        "one template": [system + words(draw, draw.randint(5, 300)) + turn + words(draw, 40) + end for _ in range(40)],
        "documents in any order": [[*system, *(t for it in draw.sample(documents, 2) for t in it)] for _ in range(40)],
        "a benchmark's prompts, which count up": [[*range(start, start + 600)] for start in range(5, 400, 25)],
    }


@pytest.mark.parametrize("scene", unrelated())
def test_prompts_that_only_share_parts_have_not_diverged(scene):
    found = serve([Ask(prompt, 2) for prompt in unrelated()[scene]], ROOMY, 4)
    assert (found.misses.keys() - UNAVOIDABLE, found.finding) == (set(), None)


def test_a_prompt_that_a_salt_keeps_apart_is_new():
    salted = [ask._replace(cache_salt=str(at)) for at, ask in enumerate(agent(4))]
    assert serve(salted, ROOMY, 2).misses.keys() == UNAVOIDABLE
    assert "diverged" in serve([ask._replace(cache_salt="one") for ask in salted], ROOMY, 2).misses


def on_two_ranks(monkeypatch, route, blocks=ROOMY, chats=8):
    """Conversations of three turns. Return the engines' own hits, our misses and the finding."""
    draw, ranks, hits = Random(3), [], 0
    with reporting(ring_bytes=1 << 22, measures_fill=False) as reporter:
        for rank in 0, 1:
            monkeypatch.setattr(schedulers._core().vllm_config.parallel_config, "data_parallel_index", rank)
            ranks.append(Traffic(Case([], block_size=BLOCK, blocks=blocks, longest=1024)))
        system = words(draw, 64)
        histories = [system + words(draw, 600) for _ in range(chats)]
        for turn in range(3):
            for chat, history in enumerate(histories):
                traffic, id = ranks[route(chat, turn) % 2], f"{chat}-{turn}"
                traffic.add(id, history + words(draw, 50), Arrival(max_tokens=20))
                while traffic.scheduler.has_requests():
                    traffic.schedule(), traffic.update()
                hits += traffic.lives[id].hits[0]
                histories[chat] = [*traffic.lives[id].request.all_token_ids]
        reporter.read()
        recorded = reporter.recorded()
    return hits, recorded.prefix_cache.misses, prefix_misses(recorded)


def test_sticky_routing_wins_what_another_rank_had(monkeypatch):
    hits, misses, finding = on_two_ranks(monkeypatch, lambda chat, turn: chat + turn)
    sticky_hits, sticky_misses, sticky_finding = on_two_ranks(monkeypatch, lambda chat, turn: chat)
    # Each rank computes the system prompt once, however requests are routed.
    assert hits + misses["other_engine"] == sticky_hits + sticky_misses["other_engine"] == sticky_hits + 64
    assert (finding.severity, finding.count) == ("warning", misses["other_engine"])
    assert "X-data-parallel-rank" in finding.advice
    assert sticky_finding is None


def test_what_the_other_rank_has_evicted_is_not_its(monkeypatch):
    hits, misses, _ = on_two_ranks(monkeypatch, lambda chat, turn: chat + turn, blocks=70, chats=16)
    assert misses["other_engine"] == 64
    assert hits == on_two_ranks(monkeypatch, lambda chat, turn: chat, blocks=70, chats=16)[0]


def two_questions_each(is_primed=False):
    draw = Random(4)
    for document in [words(draw, 600) for _ in range(10)]:
        yield from [Ask(document, 1)] * is_primed
        yield from [Ask(document + words(draw, 100), 2) for _ in range(2)]


@pytest.mark.parametrize("windows", [MIXED, (128, 128)], ids=str)
@pytest.mark.parametrize("load", [two_questions_each, lambda: loads.multi_turn(20)], ids=["questions", "turns"])
def test_keeping_every_window_wins_what_was_not_kept(windows, load):
    today, then = (serve(load(), ROOMY, 1, windows=windows, retention=each) for each in (0, None))
    assert today.misses.keys() - UNAVOIDABLE == {"window_not_kept"}
    assert today.hits + today.misses["window_not_kept"] == then.hits
    assert (then.misses.keys(), then.finding) == (UNAVOIDABLE, None)


def test_a_state_is_kept_where_a_prompt_ends():
    today, then = (serve(two_questions_each(is_primed), ROOMY, 1, windows=MAMBA) for is_primed in (False, True))
    assert (today.hits, today.misses["state_not_kept"]) == (0, 10 * (600 // BLOCK * BLOCK))
    assert (today.finding.severity, today.finding.count) == ("warning", today.misses["state_not_kept"])
    assert (today.tokens - today.hits) - (then.tokens - then.hits) == pytest.approx(today.finding.count, rel=0.02)
    assert (then.misses.keys(), then.finding) == (UNAVOIDABLE, None)


@pytest.mark.parametrize("windows", [MIXED, MAMBA], ids=str)
def test_a_larger_pool_wins_what_a_hybrid_model_had_evicted(windows):
    today, then = (serve(loads.multi_turn(40), blocks, 1, windows=windows) for blocks in (300, ROOMY))
    assert today.misses["evicted"] > today.tokens / 10
    assert (today.misses.get("other"), then.misses.get("evicted")) == (None, None)
    assert today.hits + today.misses["evicted"] == pytest.approx(then.hits, abs=0.04 * today.tokens)


def test_a_hybrid_models_first_uses_of_a_system_prompt_are_no_finding():
    system = words(draw := Random(5), 1900)
    found = serve([Ask(system + words(draw, 40), 2) for _ in range(4)], ROOMY, 1, windows=MAMBA)
    assert (found.misses["state_not_kept"], found.finding) == (1900 // BLOCK * BLOCK, None)


LARGE = {"windows": MAMBA, "block_size": 512}


def test_a_system_prompt_shorter_than_a_block_hits_once_it_fills_one():
    def asks(shared):
        return [Ask(words(Random(6), shared) + words(Random(at + 10), 300), 2) for at in range(20)]

    today, then = serve(asks(400), 200, 1, **LARGE), serve(asks(512), 200, 1, **LARGE)
    assert (today.hits, today.misses.keys() - UNAVOIDABLE) == (0, {"large_block"})
    assert today.misses["large_block"] == pytest.approx(19 * 400, rel=0.2)
    assert (today.finding.severity, today.finding.count) == ("warning", today.misses["large_block"])
    assert (then.hits, then.finding) == (19 * 512, None)


def test_a_smaller_match_unit_wins_what_turns_lost_to_a_large_block():
    today, then = (serve(loads.multi_turn(20), 200, 1, match_unit=unit, **LARGE) for unit in (None, 32))
    assert today.hits + today.misses["large_block"] == pytest.approx(then.hits, rel=0.2)
    assert then.finding is None
