"""Why the prefix cache missed in whole engines, whose data-parallel ranks are processes of their own."""

import json
from random import Random

import pytest

from support import sglang_runs
from support.launching import PROGRAMS, Launch
from support.recordings import recorded_by
from support.vllm_server import Server
from unit.report.reporting import data, explained, findings_by_name, missing

pytestmark = pytest.mark.engine
CHATS = 6


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    flags = "--data-parallel-size", 2, "--api-server-count", 1, "--enable-prompt-tokens-details", "--block-size", 32
    with Server(tmp_path_factory.mktemp("ranks"), {"step_ms": 5, "token_us": 100, "is_async": True}, *flags) as run:
        draw, run.cached = Random(0), {}

        def words(count):
            return draw.choices(range(10, 999), k=count)

        def ask(session, turn, prompt, rank):
            headers = {"X-Session-ID": session, "X-data-parallel-rank": str(rank % 2)}
            usage = json.load(run.post(f"{session}-{turn}", {"prompt": prompt, "max_tokens": 2}, **headers))["usage"]
            run.cached[f"{session}-{turn}"] = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)

        for chat in range(CHATS):
            hopping, sticky = words(2000), words(2000)
            for turn in range(3):
                hopping, sticky = hopping + words(64), sticky + words(64)
                ask(f"hopping{chat}", turn, hopping, chat + turn)
                ask(f"sticky{chat}", turn, sticky, chat)
        head, rest = words(40), words(2000)
        for turn in range(3):
            ask("nonce", turn, head + words(4 + turn) + rest, 0)
        run.stop()
        run.finish()
    recorded_by(run)
    run.collected = run.folder / "collected.jsonl"
    return run


def test_the_other_rank_had_what_sticky_turns_hit(served):
    def hits(kind):
        return sum(tokens for name, tokens in served.cached.items() if name.startswith(kind))

    elsewhere = served.telemetry.total("kv_cache.misses", {"miss.cause": "other_engine"})
    assert hits("hopping") + elsewhere == hits("sticky")
    finding = findings_by_name(data(served.collected))["prefix-cache"]
    assert (finding["severity"], finding["count"]) == ("warning", elsewhere)
    assert not missing(" ".join(finding["evidence"]), str(CHATS), "sessions")


def test_explain_says_why_a_sessions_turn_missed(served):
    assert served.request("hopping0-1")["gen_ai.conversation.id"] == "hopping0"
    hopped, nonce, sticky = (explained(id, served.collected) for id in ("hopping0-1", "nonce-2", "sticky0-1"))
    assert not missing(" ".join(hopped["explanation"]), served.request("hopping0-0")["request.id"], "2,048", "rank")
    assert not missing(" ".join(nonce["explanation"]), served.request("nonce-1")["request.id"], "32")
    assert "previous turn" not in " ".join(sticky["explanation"])


def on_sglang(folder, scene):
    variables = sglang_runs.variables() | {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "SGLANG_NCCL_SO_PATH": "none"}
    if scene == "windows":
        others = set(variables["SGLANG_DISABLED_MODEL_ARCHS"].split(",")) - {"gemma2"}
        variables["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(others)
    run = Launch(folder, ["python", PROGRAMS / "sglang_prefixes.py", scene], "sglang", variables).finish()
    return {each["request.id"]: each for each in run.telemetry.spans("request")}, run.result


def test_sglangs_ranks(tmp_path):
    spans, cached = on_sglang(tmp_path, "ranks")
    assert (cached["hopped"], cached["nonce"]) == (0, 40)
    assert spans["hopped"]["request.missed_tokens.other_engine"] == pytest.approx(cached["sticky"], abs=16)
    assert spans["hopped"]["request.previous_turn.other_engine"]
    assert spans["nonce"]["request.missed_tokens.diverged"] == pytest.approx(cached["moved"] - 40, rel=0.1)
    assert spans["nonce"]["request.diverged.token"] == 40


def test_sglangs_sliding_windows(tmp_path):
    spans, cached = on_sglang(tmp_path, "windows")
    assert cached["second"] < cached["third"]
    assert cached["second"] + spans["second"]["request.missed_tokens.window_not_kept"] == pytest.approx(
        cached["third"], abs=16
    )
