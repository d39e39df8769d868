"""Start-ups of the real vLLM that fail, or wait for a model hub. vLLM's own errors and the hub give the truth."""

import pytest

from otel_llm_inference.report.analysis.findings import slow_startup
from support.launching import PROGRAMS, Launch
from unit.report.reporting import data, missing, said

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    command = ["python", PROGRAMS / "vllm_bad_starts.py"]
    return Launch(tmp_path_factory.mktemp("starts"), command, "vllm", {"HF_HUB_OFFLINE": None}).finish()


@pytest.fixture(autouse=True)
def _reports_read_the_runs_history(run, monkeypatch):
    monkeypatch.setenv("OTEL_LLM_INFERENCE_BLACKBOX_DIR", str(run.blackbox))


@pytest.fixture(scope="module")
def starts(run):
    return sorted(run.telemetry.spans("startup"), key=lambda each: each.start)


def finding(name):
    [found] = [each for each in data("--last", "1h")["findings"] if each["name"] == name]
    return found


def test_a_refused_configuration_is_a_failed_start_though_the_program_catches_it(run, starts):
    kind, message = run.result["raised"][0]
    assert starts[0]["error.type"] == kind
    assert message.startswith(starts[0].error)
    assert "max_model_len (1000000000)" in starts[0].error


def test_the_engine_cores_error_takes_the_place_of_the_front_ends(run, starts):
    assert "See root cause above" in run.result["raised"][1][1]
    assert (starts[1]["error.type"], starts[1]["role"]) == ("ValueError", "engine_core")
    assert f"ValueError: {starts[1].error}" in "".join(line for line in run.output.splitlines() if "EngineCore" in line)
    assert starts[1]["code.file.path"].startswith("vllm/v1/")


def test_a_workers_error_comes_through_two_processes_without_its_password(run, starts):
    failed = starts[2]
    assert (failed["error.type"], failed["role"], failed["rank"]) == ("KeyError", "worker", 1)
    assert failed.error == "'no weights at https://***@store/shard-3'"
    assert failed["startup.caused_by"] == "FileNotFoundError: shard-3"
    assert failed["code.function.name"] == "RigWorker.load_model"
    assert "hunter2" not in str(run.log)


def test_vllms_own_spans_keep_the_error_without_its_password(run):
    said = {each.error for each in run.telemetry.all_spans if each.scope.startswith("vllm.")}
    assert "KeyError: 'no weights at https://***@store/shard-3'" in said
    sent = b"".join(each.body for each in run.collector.received)
    assert b"in load_model\nKeyError: 'no weights at https://***@store/shard-3'" in sent
    assert b"hunter2" not in sent


def test_a_process_that_is_killed_is_the_cause(starts):
    assert (starts[3]["error.type"], starts[3]["role"]) == ("killed", "engine_core")
    found = finding("failed-startup")
    assert (found["count"], found["severity"]) == (4, "note")  # the program caught each, and went on
    assert not missing(said(found), "engine core", "killed", "model load", "KeyError", "succeeded")
    assert "root cause" not in said(found)


def test_time_on_the_hub_is_named_with_its_line_and_gets_the_hubs_advice(run, starts, monkeypatch):
    assert starts[4].get("error.type") is None
    monkeypatch.setattr(slow_startup, "SLOW_SECONDS", 0)
    monkeypatch.setattr(slow_startup, "NOTABLE_SHARE", 0.01)  # the rest of a start-up is long on a loaded host
    on_hub = [
        [each for found in start["waits_by_work"].values() for each in found if each["kind"].startswith("hub_")]
        for start in data("--last", "1h")["startups"]
    ]
    assert on_hub[:-1] == [[]] * 4
    assert sum(each["seconds"] for each in on_hub[-1]) == pytest.approx(run.result["hub_seconds"], rel=0.5)
    assert on_hub[-1][0]["place"].split("(")[1].startswith(("vllm/", "transformers/"))
    found = finding("slow-startup")
    assert "HF_HUB_OFFLINE=1" in found["advice"]
    assert "VLLM_CACHE_ROOT" not in found["advice"]
