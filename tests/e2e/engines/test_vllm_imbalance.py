"""`vllm serve` with two data-parallel ranks, first left to balance them, and then with every request sent to rank 1."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from support import recordings
from support.launching import FORKED
from support.rig.rig_phases import Phases
from support.vllm_server import Server
from unit.report.reporting import data, explained, findings_by_name, missing, report, said, section

pytestmark = pytest.mark.engine
REQUESTS, TOKENS = 48, 30


def send(server, name, **headers):
    """More than one rank can serve, and less than two can. Returns each request's TTFT."""

    def one(number):
        time.sleep(number / 9)
        return server.stream(f"{name}-{number}", tokens=TOKENS, **headers)[0]

    with ThreadPoolExecutor(REQUESTS) as pool:
        return [*pool.map(one, range(REQUESTS))]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    flags = "--data-parallel-size", 2, "--api-server-count", 1, "--max-num-seqs", 4
    flags += "--distributed-executor-backend", "uni"
    folder = tmp_path_factory.mktemp("ranks")
    with Server(folder, {"step_ms": 20}, *flags, is_recorded=True, variables=FORKED) as server:
        server.phases = Phases()
        with server.phases.of("pinned"):
            server.waited = send(server, "pinned", **{"X-data-parallel-rank": "1"})
        with server.phases.of("balanced"):
            send(server, "balanced")
        server.stop()
        yield server


def window(run, phase):
    return [*run.phases[phase], str(run.recording)]


def test_the_finding_names_both_ranks_and_about_the_wait_that_clients_had(run):
    found = data(*window(run, "pinned"))
    finding = findings_by_name(found)["imbalance"]
    assert finding["severity"] == "warning"
    assert "at rank 1 while rank 0 had room" in finding["summary"]
    assert 0.5 * sum(run.waited) < finding["seconds"] < sum(run.waited)
    assert not missing(said(finding), "X-data-parallel-rank")


def test_ranks_are_shown_apart_even_if_one_has_never_had_a_request(run):
    ranks = [(each["name"], each["requests"], each["output_tokens"]) for each in data(*window(run, "pinned"))["ranks"]]
    assert ranks == [("rank 0", 0, 0), ("rank 1", REQUESTS, REQUESTS * TOKENS)]
    assert not missing(section(report(*window(run, "pinned")).stdout, "Ranks"), "rank 0", "rank 1", str(REQUESTS))


@pytest.mark.parametrize("objectives", [(), ("--slo", "ttft.p95=200ms")])
def test_nothing_advises_a_replica(run, objectives):
    findings = findings_by_name(data(*objectives, *window(run, "pinned")))
    tuned = CliRunner().invoke(main, ["tune", "--json", *objectives, *window(run, "pinned")], catch_exceptions=False)
    answer = json.loads(tuned.stdout)
    assert "overload" not in findings
    assert findings["queueing"]["advice"] == findings["imbalance"]["advice"]
    assert "replica" not in " ".join([*map(said, findings.values()), answer["no_prediction"]])
    assert (answer["replicas"], missing(answer["no_prediction"], "rank 0", "X-data-parallel-rank")) == (None, [])


def test_explain_names_the_rank_that_had_room(run):
    found = explained(f"pinned-{REQUESTS - 1}", run.recording)
    assert "rank 0 had no queue" in " ".join(found["explanation"])
    assert not missing(found["advice"], "X-data-parallel-rank")


def test_metrics_alone_show_it(run):
    assert "at rank 1" in findings_by_name(data(recordings.metrics_alone(run.recording)))["imbalance"]["summary"]


def test_with_the_advice_followed_both_ranks_work_and_it_is_not_raised(run):
    found = data(*window(run, "balanced"))
    assert "imbalance" not in findings_by_name(found)
    assert sum(each["requests"] for each in found["ranks"]) == REQUESTS
    assert all(each["requests"] > REQUESTS / 4 for each in found["ranks"])
