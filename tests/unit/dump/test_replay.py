"""What a replay takes from a dump, what it says of a bad one, and how it treats a child that dies or hangs."""

import os
import re
import sys
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.dump import reader
from otel_llm_inference.dump.replay import allowed, plan, run
from otel_llm_inference.dump.replay.player import Progress
from otel_llm_inference.dump.replay.supervisor import Outcome, supervise
from support.dump_records import traffic, write

RECORDS, _ = traffic(20)
GAP = {"type": "gap", "records": 7, "cause": "queue full"}
UNSAFE = {
    "trust_remote_code": True,
    "worker_cls": "package.Worker",
    "scheduler_cls": "package.Scheduler",
    "logits_processors": ["package:Processor"],
    "additional_config": {"any": 1},
    "hf_overrides": {"auto_map": {}},
    "speculative_config": {"model": "org/draft"},
    "distributed_executor_backend": "package.Executor",
    "load_format": "pt",
    "quantization": "package.Method",
    "revision": "refs/pr/1",
    "attn_implementation": "org/kernel",
    "tensor_parallel_size": 5000,
    "max_num_seqs": "8",
}


def replay(*arguments):
    return CliRunner().invoke(main, ["replay", *map(str, arguments)])


@pytest.mark.parametrize("engine", plan.ENGINES)
def test_only_plain_settings_come_from_a_dump_and_any_from_the_user(tmp_path, engine):
    write(tmp_path, RECORDS, engine=engine, settings=UNSAFE | {"dtype": "float16", "seed": 1})
    orders = run.orders(plan.make(tmp_path), None, {"seed": 2, "worker_cls": "mine.Worker"})
    assert orders["settings"] == {"dtype": "float16", "seed": 2, "worker_cls": "mine.Worker"}
    assert (orders["model"], orders["is_trusted"]) == ("org/model", False)


def test_only_plain_sampling_parameters_come_from_a_dump():
    given = {"top_k": 5, "extra_args": {"kv_transfer_params": {}}, "structured_outputs": {"_backend": "x"}}
    assert allowed.only(allowed.SAMPLING, given) == {"top_k": 5}


def test_a_dump_cannot_pick_a_model_that_came_with_it_or_has_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "plain", "coded":
        (tmp_path / name).mkdir()
    (tmp_path / "coded/modeling.py").touch()
    (tmp_path / "link").symlink_to("plain")
    assert allowed.model(f"{tmp_path}/plain") == f"{tmp_path}/plain"
    for name in "plain", "./plain", f"{tmp_path}/coded", f"{tmp_path}/link", "s3://bucket/model", "", "/\0", "a" * 999:
        with pytest.raises(plan.CannotReplay, match="--model"):
            allowed.model(name)


@pytest.mark.parametrize(
    ("records", "changes", "message"),
    [
        (RECORDS, {"version": 2}, "is a dump of version 2, and this release reads version 1"),
        (RECORDS, {"format": "other"}, "is not an input dump"),
        (RECORDS, {"engine": "\x1b[2Jos"}, "a dump of \\x1b[2Jos cannot be replayed"),
        (RECORDS[:1], {}, "has no step to replay"),
        ([RECORDS[0] | {"prompt": None}, *RECORDS[1:]], {}, "requests with prompt_embeds cannot be replayed"),
        (RECORDS, {}, "vllm is not installed"),
        ([], {}, "holds no input dump"),
    ],
)
def test_what_cannot_be_replayed_is_named(tmp_path, records, changes, message):
    write(tmp_path, records, **changes)
    result = replay(tmp_path)
    assert (result.exit_code, message in result.output) == (2, True), result.output


def test_the_steps_after_the_last_gap_are_chosen(tmp_path):
    write(tmp_path, [*RECORDS, GAP, *traffic(5)[0], GAP])
    assert (
        "2 gaps; at the last: 7 records were dropped (queue full). Its last unbroken 5 of 25" in replay(tmp_path).output
    )
    printed = replay(tmp_path, "--print-steps")
    assert (len(printed.stdout.splitlines()), printed.stderr.count("Gap: 7 records")) == (25, 2)


@pytest.mark.parametrize("failure", [[], [{"type": "failure", "step": 10, "error": "E", "message": ""}]])
@pytest.mark.parametrize(("executor", "fatal"), [("uni", 10), ("mp", 9)])
def test_of_two_steps_in_flight_the_workers_is_named_and_so_is_the_other(tmp_path, executor, fatal, failure):
    ninth, tenth = (at for at, each in enumerate(RECORDS) if each["type"] == "step" and each["step"] in (9, 10))
    ahead = [each for each in RECORDS[ninth : tenth + 1] if each["type"] != "output"]
    write(tmp_path, RECORDS[:ninth] + ahead + failure, settings={"distributed_executor_backend": executor})
    lines = []
    run.verdict(plan.make(tmp_path).stretch, Outcome(Progress("done"), None), lines.append)
    assert lines[-2].startswith("Steps 9 and 10 were in flight")
    assert re.findall(r"step (\d+)", lines[-1]) == [str(fatal)]


@pytest.mark.parametrize(
    ("ending", "seconds", "fate"),
    [
        ("os.kill(os.getpid(), 9)", 60, "was ended by signal 9 (Killed)"),
        ("os._exit(7)", 60, "exited with status 7"),
        ("time.sleep(600)", 0.2, "hung for 0.2 s"),
    ],
)
def test_a_child_that_dies_or_hangs_in_the_dumps_last_step(tmp_path, ending, seconds, fate):
    write(tmp_path, RECORDS[: next(at for at, each in enumerate(RECORDS) if each.get("step") == 9) + 1])
    program = f"import os, sys, time\nos.write(int(sys.argv[1]), input().encode() + b'\\n')\n{ending}"
    progress, lines = {"stage": "replaying", "step": 9, "steps": 9}, []
    outcome = supervise([sys.executable, "-c", program], progress, os.environ, seconds)
    assert run.verdict(plan.make(tmp_path).stretch, outcome, lines.append) == 3
    assert lines[-1] == f"Failure: came back. In step 9 the engine {fate}"


@pytest.mark.parametrize(("last_step", "verdict"), [(11, "came back"), (12, "came back"), (10, "a new one")])
def test_a_separate_worker_may_die_before_or_after_its_last_output_gets_out(last_step, verdict):
    stretch = plan.Stretch(0, True, failure=Mock(error="RuntimeError", message=""), in_flight_at_failure=[11, 12])
    progress = Progress("replaying", step=last_step, steps=9, in_flight=2, workers_are_apart=True, error="RuntimeError")
    lines = []
    run.verdict(stretch, Outcome(progress, None), lines.append)
    assert lines[-1].startswith(f"Failure: {verdict}.")


@pytest.mark.parametrize(("has_drafts", "named"), [(False, [2, 3]), (True, [2, 3, 1])])
def test_a_device_fault_may_be_that_of_a_draft_model_whose_step_has_its_output(has_drafts, named):
    stretch = plan.Stretch(0, False, has_drafts)
    for number in 1, 2, 3:
        stretch.add(Mock(reader.Step, number=number, rows=[Mock(request=Mock(id="a"))]))
        if number == 2:
            stretch.add(Mock(reader.Output, number=1))
    stretch.add(reader.Failure(3, "RuntimeError", "CUDA error: device-side assert triggered"))
    assert (stretch.on_device, stretch.fatal_step) == (named, 2)
