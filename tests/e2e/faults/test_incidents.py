"""What an operator finds after repeated stalls, a restart, or many engines that hang together."""

import shlex
from contextlib import closing

import pytest
from click.testing import CliRunner

from e2e.faults.toy import Toy, blackbox
from otel_llm_inference.blackbox import record, salvage
from otel_llm_inference.cli import main
from otel_llm_inference.journal import events
from otel_llm_inference.journal.folder import Journals
from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.launch import folders
from otel_llm_inference.reporter.follower import Follower
from otel_llm_inference.reporter.probes.forensics import Forensics
from otel_llm_inference.settings import Settings
from support.folding import ENGINE, Fold

IN_A_STEP = [events.EngineSeen("e", "e", "toy", "1", "model"), events.StepScheduled("e", 1, 1, ["a"], [], 5, 0)]


def watched(tmp_path):
    """A fold with a forensics, for the engine `e`."""
    run = Fold(Forensics(Journals(tmp_path), Settings(blackbox_dir=str(tmp_path / "box"))))
    run.feed(IN_A_STEP[0])
    return run


def abandoned(box, recorded):
    """A launch's folder as a container leaves it: no lock is held, and the next process has the same id."""
    writer = folders.open_first_journal(Settings(blackbox_dir=str(box), journal_megabytes=1))
    writer.append(recorded)
    writer._file.close()
    return writer.path.parent


def test_the_latest_stall_has_a_record_however_many_came_before(tmp_path):
    run = watched(tmp_path)
    for number in range(1, 6):
        run.feed(events.StepScheduled("e", number, 1, [], [], 5, 0))
        run.wait(31)
        run.feed(events.StepExecuted("e", number, 0, run.now - 1, run.now, None))
        run.feed(events.StepCompleted("e", number, 1))
        run.wait(1)
    paths = [span["blackbox.path"] for span in run.read().spans("stall", {"stall.recovered": False})]
    assert len(paths) == 5
    assert sorted(map(str, (tmp_path / "box").iterdir())) == sorted(paths[-3:])


def test_the_logged_command_can_be_pasted_whatever_the_black_boxs_path(tmp_path, caplog):
    (folder := tmp_path / "the team's disk").mkdir()
    run = watched(folder)
    run.feed(IN_A_STEP[1])
    run.wait(31)
    run.feed(events.EngineStopping("e", "RuntimeError"))
    kept = [run.read().span(name)["blackbox.path"] for name in ("stall", "crash")]
    commands = [shlex.split(message.partition("See: ")[2]) for message in caplog.messages]
    assert commands == [["otel-llm-inference", "blackbox", path] for path in kept]


def test_the_reporter_shows_life_for_each_of_many_engines_that_hang_together(tmp_path):
    run = watched(tmp_path)
    Heartbeat.create(tmp_path)
    with closing(Heartbeat.of(tmp_path)) as heartbeat:
        Follower(Journals(tmp_path), run.exporter, heartbeat)
        for rank in range(1, 9):
            run.feed(events.EngineSeen(f"e.{rank}", "e", "toy", "1", "model", rank))
            run.feed(events.StepScheduled(f"e.{rank}", 1, 1, [], [], 5, 0))
        run.wait(31)
        assert heartbeat.read().beats >= run.read().total("stalls") == 8


def test_a_data_parallel_rank_that_waits_for_anothers_compile_is_not_stalled():
    run = Fold()
    run.feed(
        events.EngineSeen("other", ENGINE, "toy", "1", "model", 1), events.StepScheduled(ENGINE, 1, 1, [], [], 5, 0)
    )
    run.feed(events.CompileBegan(1, 2, None, run.now, "dynamo", "serving", "other", 0, None, {}), pid=2)
    run.wait(40)
    assert run.read().total("stalls") == 0
    run.feed(events.CompileEnded(2, False, {}, None), pid=2)
    run.wait(31)
    assert run.read().total("stalls") == 1


def test_a_crash_names_the_step_that_failed_though_the_one_before_completes_after_it():
    run = Fold()
    run.arrive("a", "b")
    run.feed(events.StepScheduled(ENGINE, 1, 1, ["a"], [], 10, 0), events.StepScheduled(ENGINE, 2, 2, ["b"], [], 10, 1))
    for number, error in (1, None), (2, ("FloatingPointError", "")):
        run.feed(events.StepExecuted(ENGINE, number, 0, run.now - 1, run.now, error), pid=2)
    run.feed(events.StepCompleted(ENGINE, 1, 1), events.StepScheduled(ENGINE, 3, 1, [], ["a"], 0, 1))
    run.feed(events.EngineStopping(ENGINE, "RuntimeError"))
    crash = run.read().span("crash")
    assert (crash["step.number"], crash["request.ids"], crash["error.type"]) == (2, ["a", "b"], "FloatingPointError")


def test_ranks_that_wait_for_one_that_raised_are_a_stall_of_that_step():
    run = Fold()
    run.arrive("a")
    run.feed(events.QueuesChanged(ENGINE, 1, 0), events.StepScheduled(ENGINE, 1, 1, ["a"], [], 10, 0))
    run.feed(*(events.StepExecuted(ENGINE, 1, rank, run.now - 1, run.now, None) for rank in range(3)))
    run.feed(events.StepCompleted(ENGINE, 1, 1), events.StepScheduled(ENGINE, 2, 1, [], [], 0, 1))
    run.feed(*(events.StepExecuted(ENGINE, 2, rank, run.now - 1, run.now, ("KeyError", "")) for rank in (1, 2)))
    run.wait(31)
    run.wait(31)
    [stall] = run.read().spans("stall")
    assert (stall["stall.kind"], stall["step.number"], stall["step.ranks_not_returned"]) == ("step", 2, [0])
    assert "KeyError" in str(stall.error)


def test_a_sweep_leaves_its_own_launch_and_the_post_of_one_that_is_starting(tmp_path, monkeypatch):
    own = abandoned(tmp_path, IN_A_STEP)  # a process cannot see its own lock
    (starting := tmp_path / "otel-llm-inference-starting").mkdir(0o700)
    Heartbeat.create(starting)
    monkeypatch.setattr(Heartbeat, "take", lambda heartbeat: pytest.fail("its reporter would find the heartbeat taken"))
    salvage.sweep(Settings(blackbox_dir=str(tmp_path)), own)
    assert set(tmp_path.iterdir()) == {own, starting}


def test_a_restarted_container_salvages_its_predecessors_journals_and_says_so(tmp_path, caplog):
    abandoned(tmp_path, IN_A_STEP)
    salvage.sweep(Settings(blackbox_dir=str(tmp_path)), tmp_path / "own")
    [kept] = tmp_path.iterdir()
    assert kept.name.startswith("crash-")
    assert f"otel-llm-inference blackbox {kept}" in caplog.text


def test_half_written_records_count_towards_the_cap(tmp_path):
    for second in range(20):
        (record.keep({}, tmp_path, "crash", "cause", when=second) / record.INCIDENT).unlink()
    assert len(list(tmp_path.iterdir())) == record.MAX_KEPT["crash"]


def test_a_journal_with_senseless_values_gets_a_message(tmp_path):
    launch = abandoned(tmp_path, [IN_A_STEP[0], events.StepScheduled("e", "one", 1, 2, 3, 4, 5)])
    result = CliRunner().invoke(main, ["blackbox", str(launch)], catch_exceptions=False)
    assert (result.exit_code, "make no sense" in result.output) == (2, True)


@pytest.mark.engine
def test_after_a_restart_the_crash_is_printed_and_not_the_running_engine(tmp_path):
    launch = abandoned(tmp_path / "old", IN_A_STEP)
    (box := tmp_path / "blackbox").mkdir()
    record.keep(record.tails_in(launch), box, "crash", "the cause", when=0)
    with Toy(tmp_path, "serve(); pause('idle')", {"OTEL_LLM_INFERENCE_JOURNAL_DIR": None}) as run:
        run.journals = box
        run.reach("idle")
        text = blackbox(box).stdout
        run.release("idle")
        run.finish()
    assert text.startswith("Crash at 1970-01-01T00:00:00Z: the cause")


@pytest.mark.engine
def test_a_running_engine_is_found_in_a_journal_folder_of_its_own(tmp_path, monkeypatch):
    with Toy(tmp_path, "serve(); pause('idle')") as run:
        run.reach("idle")
        monkeypatch.setenv("OTEL_LLM_INFERENCE_BLACKBOX_DIR", str(run.blackbox))
        monkeypatch.setenv("OTEL_LLM_INFERENCE_JOURNAL_DIR", str(run.journals))
        text = blackbox().stdout
        run.release("idle")
        run.finish()
    assert text.startswith("The engine is running")


STUCK_IN_THE_SDK = """
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
class Slow(SpanProcessor):
    def on_end(self, span): pause('hang')
(tracers := TracerProvider()).add_span_processor(Slow())
serve(in_step=at(7, lambda: tracers.get_tracer('own').start_span('own').end()))
"""


@pytest.mark.engine
def test_an_engine_that_is_stuck_in_its_own_tracing_has_its_stack(tmp_path):
    with Toy(tmp_path, STUCK_IN_THE_SDK, {"OTEL_LLM_INFERENCE_STALL_SECONDS": 1}) as run:
        [stall] = run.wait_for(lambda: run.telemetry.spans("stall"), "a stall")
        run.release("hang")
        run.finish()
    assert "in pause" in stall["code.stacktrace"]
    assert stall["code.stacktrace"].count(" Thread ") == 1
