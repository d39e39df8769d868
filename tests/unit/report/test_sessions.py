"""Why a session's turn missed the prefix cache, from the events of two ranks to the words of `explain`."""

import json
from random import Random

import pytest

from otel_llm_inference.capture.scheduler import digests, samples
from otel_llm_inference.journal import events
from otel_llm_inference.state.kv_cache.prefixes import sessions
from support.folding import ENGINE, Fold
from unit.report.reporting import explained, missing, span, write

BLOCK, SECOND_RANK = 16, f"{ENGINE}.1"
TEXT = Random(0).choices(range(100_000), k=3000)


class Ranks(Fold):
    def __init__(self):
        super().__init__()
        self.feed(events.EngineSeen(SECOND_RANK, ENGINE, "toy", "1", "model", 1))
        self.feed(*(events.PrefixCacheDescribed(each, BLOCK, "lru") for each in (ENGINE, SECOND_RANK)))

    def ask(self, id, tokens, session="chat", engine=ENGINE, cached=0, response=None, tenant=None):
        self.wait(2)
        self.feed(
            events.RequestReceived(ENGINE, id, response or id, self.now, None, session=session, tenant=tenant),
            events.RequestQueued(engine, id, "text_completion", len(tokens), 1),
            events.BlocksHashed(engine, id, 0, digests.of_tokens(tokens, BLOCK), samples=samples.of_prompt(tokens)),
            events.RequestAdmitted(engine, id, 1, cached),
            events.RequestFinished(engine, id, "length", 1, len(tokens)),
            events.RequestAnswered(ENGINE, id, "length", 1),
        )

    def previous(self, id, field="id"):
        return self.read().span("request", {"request.id": id}).get(f"request.previous_turn.{field}")


def test_a_turn_names_the_one_before_it_on_any_rank():
    ranks = Ranks()
    ranks.ask("first", TEXT[:1000])
    ranks.ask("stranger", TEXT[::-1], session="another")
    ranks.ask("second", TEXT[:1200], engine=SECOND_RANK)
    second = ranks.read().span("request", {"request.id": "second"})
    assert (second["gen_ai.conversation.id"], second["request.missed_tokens.other_engine"]) == ("chat", 992)
    fields = "id", "input_tokens", "seconds", "other_engine", "differs_at"
    assert [ranks.previous("second", each) for each in fields] == ["first", 1000, 4, True, None]
    assert ranks.previous("stranger") is None


def test_a_rewritten_history_says_where_it_changes():
    ranks = Ranks()
    ranks.ask("first", TEXT[:1000])
    ranks.ask("longer", TEXT[:2000], cached=992)
    ranks.ask("summarised", TEXT[:330] + TEXT[2500:], cached=320)
    assert [ranks.previous(each, "differs_at") for each in ("longer", "summarised")] == [None, 320]


def test_the_samples_of_one_call_are_one_turn_and_tenants_sessions_are_apart():
    ranks = Ranks()
    ranks.ask("first", TEXT[:100])
    ranks.ask("0_second", TEXT[:200], response="second")
    ranks.ask("1_second", TEXT[:200], response="second")
    ranks.ask("theirs", TEXT[:200], tenant="other")
    assert [*map(ranks.previous, ("0_second", "1_second", "theirs"))] == ["first", "first", None]


def test_idle_sessions_are_forgotten(monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 2)
    ranks = Ranks()
    for id, session in enumerate("abacab"):
        ranks.ask(str(id), TEXT[:50], session)
    assert [ranks.previous(id) for id in "45"] == ["2", None]


TURN = {
    "request.id": "turn",
    "gen_ai.conversation.id": "chat",
    "gen_ai.usage.input_tokens": 3000,
    "engine.name": "vllm",
}
TURN |= {"request.time.prefill": 0.9, "request.time.decode": 0.1}
PREVIOUS = {"id": "before", "input_tokens": 2800, "seconds": 95.0}
# A request's attributes, those of its previous turn, the facts in its explanation, and one in its advice.
CASES = {
    "diverged": (
        {"missed_tokens.diverged": 2750, "diverged.token": 32, "diverged.from": "source"},
        {"differs_at": 32},
        ["source", "32", "2,750", "before"],
        "timestamp",
    ),
    "other rank": ({"missed_tokens.other_engine": 2800}, {"other_engine": True}, ["2,800"], "X-data-parallel-rank"),
    "evicted": ({"missed_tokens.evicted": 2800}, {}, ["2,800", "evicted", "95.0 s"], "--gpu-memory-utilization"),
    "window": ({"missed_tokens.window_not_kept": 2800}, {}, ["window"], "--prefix-cache-retention-interval"),
    "state": ({"missed_tokens.state_not_kept": 2800}, {}, ["Mamba"], "first"),
    "large block": ({"missed_tokens.large_block": 2800}, {}, ["block"], "--block-size"),
    "rewritten": ({"missed_tokens.new": 2600}, {"differs_at": 400}, ["before", "400"], None),
}


def turn(own, previous):
    known = {f"request.{key}": value for key, value in own.items()}
    known |= {f"request.previous_turn.{key}": value for key, value in (PREVIOUS | previous).items()}
    return span("request", 100, 101, TURN | known)


@pytest.mark.parametrize("case", CASES)
def test_explain_says_why_a_turn_missed(tmp_path, case):
    own, previous, facts, advice = CASES[case]
    found = explained("turn", write(tmp_path, span("startup", 0, 1, {"engine.name": "vllm"}), turn(own, previous)))
    assert not missing(" ".join(found["explanation"]), *facts)
    assert found["advice"] is None if advice is None else not missing(found["advice"], advice)


def test_a_turn_that_hit_needs_no_word_on_the_cache(tmp_path):
    hit = span("request", 100, 101, TURN | {"gen_ai.usage.cache_read.input_tokens": 2784})
    hit["attributes"] = turn({}, {})["attributes"] + hit["attributes"]
    found = explained("turn", write(tmp_path, hit))
    assert (found["advice"], "before" in " ".join(found["explanation"])) == (None, False)


def test_a_previous_turn_on_another_replica_is_found_in_its_recording(tmp_path):
    def recording(replica, request):
        (tmp_path / replica).mkdir()
        export = json.loads((path := write(tmp_path / replica, request)).read_text())
        named = {"key": "service.instance.id", "value": {"stringValue": replica}}
        export["resourceSpans"][0]["resource"] = {"attributes": [named]}
        path.write_text(json.dumps(export) + "\n")
        return path

    first = recording("a", span("request", 90, 91, TURN | {"request.id": "before"}))
    found = explained("turn", first, recording("b", span("request", 100, 101, TURN)))
    assert not missing(" ".join(found["explanation"]), "before", "10.0 s", "another")
