"""The input dump of continuous batching and its replay, with a tiny model."""

import pytest

from otel_llm_inference.dump.state import Request
from support import dumps
from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine
ENVIRONMENT = "transformers"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    command = ["python", PROGRAMS / "transformers_dumped.py"]
    return Launch(folder, command, ENVIRONMENT, {dumps.ON: folder / "dump"}).finish()


def test_every_step_equals_what_the_model_was_given(run):
    dumped = [
        [
            [token for row in step["rows"] for token in row["token_ids"]],
            [position for row in step["rows"] for position in row["positions"]],
            [row["request_id"] for row in step["rows"]],
            [row["block_tables"] for row in step["rows"]],
        ]
        for step in dumps.steps(run.folder / "dump")
    ]
    assert dumped == run.result["given"]
    assert run.telemetry.total("preemptions") > 0


def test_outputs_and_trace_ids(run):
    requests = dumps.events(run.folder / "dump", Request)
    assert {each.id: each.output for each in requests if each.id != "cancelled"} == run.result["tokens"]
    spans = {span["request.id"]: span.trace_id for span in run.telemetry.spans("request")}
    assert {each.id: each.trace_id for each in requests} == spans
    assert spans["in-span"] == run.telemetry.span("caller").trace_id


def test_a_replay_gives_the_same_batches_and_tokens(run):
    done = dumps.replay(ENVIRONMENT, run.folder / "dump")
    tokens = sum(len(each.output) for each in dumps.events(run.folder / "dump", Request))
    assert f"Batches: all {len(run.result['given'])} matched." in done.stdout
    assert f"Greedy outputs: all {tokens} tokens matched." in done.stdout
    assert done.returncode == 0


def test_a_dump_without_its_start_shows_the_effect_of_another_setting(run, tmp_path):
    done = dumps.replay(ENVIRONMENT, dumps.from_step(run.folder / "dump", 6, tmp_path), "--set", "num_blocks=64")
    assert "The 4 requests that were live are caught up first." in done.stdout
    assert "first in step 8: request late-7 had no tokens, and now has 12" in done.stdout  # it had to wait for blocks
    assert "tokens matched." in done.stdout
    assert done.returncode == 1
