"""Which process's failure a start-up is laid to, and start-ups that fail before there is an engine."""

import argparse
import sys

import pytest

from e2e.recording.running import run
from otel_llm_inference.capture import startup_errors
from otel_llm_inference.journal import events
from support.folding import ENGINE, Fold
from unit.report.reporting import data, missing, said

TRACE, FRONT_END, CORE, RANK_0, RANK_1 = 7, 1, 2, 3, 4
GAVE_UP = "RuntimeError", "See root cause above."


def failed(kind, is_second_hand=False):
    return events.StartupFailed(TRACE, (kind, "why"), is_second_hand, "", (), None, None)


@pytest.fixture
def fold():
    fold = Fold()
    fold.feed(events.StartupBegan(TRACE, 1, fold.now), pid=FRONT_END)
    for rank, pid in enumerate((RANK_0, RANK_1)):
        fold.feed(events.TaskBegan(TRACE, pid, 1, "llm_inference.model.load", fold.now, ENGINE, rank), pid=pid)
    return fold


def give_up(fold):
    fold.feed(failed("RuntimeError", True), events.StartupEnded(TRACE, ENGINE, GAVE_UP), pid=FRONT_END)


def cause(fold):
    fold.wait(2)
    root = fold.read().span("startup")
    return root.get("error.type"), root.get("process.pid")


def test_the_first_error_wins_over_later_ones_and_over_the_killing_that_follows(fold):
    fold.feed(failed("MemoryError"), pid=RANK_1)
    fold.wait(0.1)
    fold.feed(failed("TimeoutError"), pid=CORE)
    fold.exporter.process_ended(RANK_0, fold.now)
    give_up(fold)
    assert cause(fold) == ("MemoryError", RANK_1)


def test_a_death_that_is_noticed_only_after_the_others_have_complained_is_the_cause(fold):
    fold.feed(failed("RuntimeError", True), pid=RANK_0)
    give_up(fold)
    fold.wait(0.2)
    fold.exporter.process_ended(RANK_1, fold.now)
    assert cause(fold) == ("killed", RANK_1)


def test_an_error_that_was_caught_is_not_the_cause(fold):
    fold.feed(failed("ImportError"), events.TaskEnded(RANK_0, fold.now, {}, None), pid=RANK_0)
    fold.wait(0.1)
    fold.feed(failed("ValueError"), pid=CORE)
    give_up(fold)
    assert cause(fold) == ("ValueError", CORE)


def test_a_front_end_that_is_killed_for_a_ranks_error_ends_with_that_error(fold):
    fold.feed(failed("MemoryError"), pid=RANK_0)
    fold.exporter.process_ended(FRONT_END, fold.now)
    assert cause(fold) == ("MemoryError", RANK_0)


def test_a_start_up_that_succeeds_has_no_cause(fold):
    fold.feed(failed("ImportError"), pid=RANK_0)
    fold.feed(events.StartupEnded(TRACE, ENGINE, None), pid=FRONT_END)
    assert cause(fold) == (None, None)


@pytest.mark.parametrize(
    ("arguments", "refusal"),
    [
        (["--api-keyy", "hunter2", "--tokn=hunter2"], "unrecognized arguments: --api-keyy --tokn"),
        (["--port", "x"], "argument --port: invalid int value: 'x'"),
        (["--help"], "None"),
    ],
)
def test_a_refused_flag_is_named_without_a_value_that_may_be_a_secret(arguments, refusal):
    (parser := argparse.ArgumentParser()).add_argument("--port", type=int)
    with pytest.raises(SystemExit) as exited:
        parser.parse_args(arguments)
    assert str(startup_errors.of_parser(exited.value)) == refusal


@pytest.mark.engine
@pytest.mark.parametrize(("module", "is_start"), [("vllm", True), ("another", False)])
def test_an_engine_that_cannot_be_imported_has_failed_to_start(tmp_path, module, is_start):
    """The package is a stand-in for one whose native library is missing."""
    (tmp_path / f"{module}.py").write_text("raise ImportError('libcudart.so.13 is missing; token=hunter2')")
    run(tmp_path, "--out", "out", "--", sys.executable, "-c", f"import {module}")
    assert (tmp_path / "out").exists() == is_start
    if is_start:
        found = data(tmp_path / "out")["findings"][0]
        assert found["name"] == "failed-startup"
        assert not missing(said(found), "ImportError", "libcudart.so.13", "imports")
        assert "hunter2" not in said(found)
