"""Words and advice that depend on the cause of a preemption, a full pool, a command's end, a compile or a loss."""

import json

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.schema import compile_cause
from unit.report.reporting import data, missing, point, request, span, write


def findings(folder, *items):
    return {each["name"]: each for each in data(write(folder, *items))["findings"]}


def preempted(folder, cause, cap):
    engine = {"engine.name": "sglang"}
    return findings(
        folder,
        span("startup", -2, 0, engine | {"engine.settings": [f"max_total_tokens={cap}"]}),
        span("kv_cache.init", -1, 0, engine | {"kv_cache.blocks": 64, "kv_cache.block_size": 16}),
        *(request(f"req-{at}", 0, 9, blocks, engine) for at, blocks in enumerate([20, 2, 2])),
        span("preemption", 1, 1, engine | {"request.id": "req-1", "preemption.cause": cause}),
    )


@pytest.mark.parametrize(
    ("cause", "advice"), [("priority", "--max-running-requests"), ("pause", "pause"), ("failed_load", "connector")]
)
def test_memory_is_not_blamed_for_other_preemptions(tmp_path, cause, advice):
    found = preempted(tmp_path, cause, 1024)
    assert not missing(found["preemption"]["advice"], advice)
    assert "memory" not in found["preemption"]["advice"]
    assert "large-holder" not in found


@pytest.mark.parametrize(("cap", "flag"), [(1030, "--max-total-tokens"), (2048, "--mem-fraction-static")])
def test_the_setting_that_bounds_the_pool_is_named(tmp_path, cap, flag):
    found = preempted(tmp_path, "memory", cap)
    assert not missing(found["preemption"]["advice"], flag)
    assert "large-holder" in found


def test_a_kill_with_work_and_no_crash_came_while_the_engine_was_stopping(tmp_path):
    cut_off = request("req-a", 0, 1, 3, {"error.type": "unfinished"})
    found = findings(tmp_path, cut_off, point("command.exit_code", 137))["failed-command"]
    assert (found["severity"], "memory" in found["advice"]) == ("note", False)


MISSED = {"compile.miss.dimension": "x[0]", "compile.miss.size": 5, "compile.miss.warmed_sizes": [4]}


@pytest.mark.parametrize(
    ("evidence", "cause"),
    [
        ({"compile.changes": ["cache is StaticCache, and was None"]}, "cache is StaticCache, and was None"),
        ({"compile.guard": "mode == ..."}, "a guard failed (mode == ...)"),
        ({"compile.reason": "0/1: mode == ...  # f.py:3 in f\n0/0: other"}, "a guard failed (mode == ...)"),
        (
            MISSED | {"compile.miss.beyond_largest": True, "compile.changes": ["x[0] is 5, and was 4", "mask is None"]},
            "mask is None",
        ),
    ],
)
def test_a_compiles_span_and_its_findings_give_the_same_cause(tmp_path, evidence, cause):
    assert cause in compile_cause.summary({f"llm_inference.{key}": value for key, value in evidence.items()}).split(
        "; "
    )
    late = findings(tmp_path, span("compile", 0, 1, evidence | {"stage": "serving"}))["late-compile"]
    assert f"because {cause}" in late["summary"]
    at_limit = findings(tmp_path, span("compile", 0, 1, evidence | {"compile.outcome": "limit"}))["eager-fallback"]
    assert at_limit["evidence"][0].endswith(f"; {cause}")


def test_lost_events_are_not_all_blamed_on_a_small_journal(tmp_path):
    lost = point("dropped", 7, {"dropped.reason": "overrun"})
    advice = findings(tmp_path, request("req-a", 0, 1, 3), lost)["incomplete-data"]["advice"]
    assert not missing(
        advice, "log", "emptied", "OTEL_LLM_INFERENCE_JOURNAL_DIR", "OTEL_LLM_INFERENCE_JOURNAL_MEGABYTES"
    )


def test_explain_gives_the_fix_for_the_slowdown_that_held_a_request_up(tmp_path):
    known = {"slowdown.cause": "cpu_throttled", "slowdown.steps": 40, "slowdown.lost_seconds": 3.0}
    victim = request("req-a", 0, 4, 3, {"request.time.slowdown": 3.0, "request.time.decode": 1.0})
    path = write(tmp_path, victim, span("slowdown", 0, 4, known))
    explained = CliRunner().invoke(main, ["explain", "--json", "req-a", str(path)]).stdout
    assert json.loads(explained)["requests"][0]["advice"] == data(path)["findings"][0]["advice"]
