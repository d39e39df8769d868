"""Real vLLM's offline `LLM` behind web servers. Expected values are the clients'."""

import pytest

from support.launching import PROGRAMS, Launch
from unit.report.reporting import data, explained, findings_by_name, missing, said

pytestmark = pytest.mark.engine
CROWDED = "/loop", "/lock", "backlog"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    command = ["otel-llm-inference", "run", "--out", "out", "--", "python", PROGRAMS / "vllm_behind_web_server.py"]
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": 0}
    return Launch(tmp_path_factory.mktemp("blocking"), command, "vllm", variables, launcher=False).finish()


def report_on(run, phase):
    return data(*run.result["phases"][phase], run.folder / "out")


def test_a_loop_of_calls_and_a_lone_client_beside_an_idle_connection_keep_nobody_waiting(run):
    found = report_on(run, "alone")
    assert found["totals"]["requests"] == 25
    assert "blocking-generate" not in findings_by_name(found)


@pytest.mark.parametrize("phase", CROWDED)
def test_the_wait_that_the_engine_never_sees_is_near_the_clients(run, phase):
    found = report_on(run, phase)
    finding = findings_by_name(found)["blocking-generate"]
    unseen = run.result["waited"][phase] - sum(each["seconds"] for each in found["requests"])
    assert finding["severity"] == "warning"
    assert 0.3 * unseen < finding["seconds"] < 1.1 * unseen
    assert not missing(said(finding), "3", "answer", "vllm_behind_web_server.py", "vllm serve")


def test_explain_says_that_its_client_waited_longer(run):
    request = report_on(run, "/lock")["requests"][5]
    found = explained(request["id"], run.folder / "out")
    assert "blocking call" in " ".join(found["explanation"])
    assert "AsyncLLM" in found["advice"]


def test_more_threads_than_cores_cost_nothing_where_the_device_does_the_work(run):
    assert run.result["threads"] > run.result["cores"]
    assert "too-many-threads" not in findings_by_name(data(run.folder / "out"))
