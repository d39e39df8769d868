"""Waste that takes several processes to show: shared cores, a CPU quota, two servers, and SGLang's blocking call."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import recordings, sglang_runs, slowing
from support.launching import PROGRAMS, RIG, Launch
from support.rig.rig_phases import Phases
from support.vllm_server import Server
from unit.report.reporting import data, explained, findings_by_name, missing, said

pytestmark = pytest.mark.engine
CPUS = sorted(os.sched_getaffinity(0))[:2]


def findings_of(run):
    recordings.recorded_by(run)
    return findings_by_name(data(run.folder / "collected.jsonl"))


@pytest.mark.skipif(len(CPUS) < 2, reason="it takes two CPUs")
@pytest.mark.parametrize("threads", [2, 1])
@pytest.mark.parametrize("limit", ["affinity", "quota"])
def test_threads_that_spin_for_shared_cores_and_the_advised_number(tmp_path, limit, threads):
    if limit == "quota" and not slowing.can_throttle():
        pytest.skip("no cgroup can be made here")
    program = "python", PROGRAMS / "transformers_threads.py", 2 if limit == "affinity" else 1
    command = ["taskset", "-c", ",".join(map(str, CPUS)), *program]
    with Launch(tmp_path, command, "transformers", {"OMP_NUM_THREADS": threads}) as run:
        run.wait_for(Path(tmp_path, "ready").exists, "the workers")
        (tmp_path / "go-on").touch()
        if limit == "quota":
            slowing.throttle(run.process.pid, 5, 0.5)
        finding = findings_of(run.finish()).get("too-many-threads")
    if threads == 1:
        assert finding is None
    else:
        facts = ["2 workers", "2 cores"] if limit == "affinity" else ["0.5 cores"]
        assert not missing(said(finding), limit, "2 threads", "OMP_NUM_THREADS=1", *facts)


def test_sglangs_blocking_call(tmp_path):
    variables = sglang_runs.variables()
    (tmp_path / "rig_web.py").symlink_to(RIG / "rig_web.py")  # the rest of that folder is a plugin of vLLM's
    variables["PYTHONPATH"] += os.pathsep + str(tmp_path)
    run = Launch(tmp_path, ["python", PROGRAMS / "sglang_behind_web_server.py"], "sglang", variables).finish()
    assert not missing(said(findings_of(run)["blocking-generate"]), "sglang_behind_web_server.py", "async_generate")


def test_two_servers_of_which_one_gets_all_requests_and_then_half(tmp_path):
    def send(name, servers):
        def one(number):
            time.sleep(number / 9)
            servers[number % len(servers)].stream(f"{name}-{number}", tokens=30)

        with ThreadPoolExecutor(100) as pool:
            [*pool.map(one, range(100))]

    def start(name):
        (folder := tmp_path / name).mkdir()
        flags = "--served-model-name", "rig", "--max-num-seqs", 4, "--distributed-executor-backend", "uni"
        return Server(folder, {"step_ms": 20}, *flags, is_recorded=True)

    phases = Phases()
    with start("busy") as busy, start("idle") as idle:
        for name, servers in ("uneven", [busy]), ("even", [busy, idle]):
            with phases.of(name):
                send(name, servers)
        busy.stop(), idle.stop()
    both = busy.recording, idle.recording
    findings = findings_by_name(data(*both))
    assert "at launch 1 while launch 2 had room" in findings["imbalance"]["summary"]
    assert "replica" not in " ".join(map(said, findings.values()))
    assert "launch 2 had no queue" in " ".join(explained("uneven-80", *both)["explanation"])
    assert "imbalance" not in findings_by_name(data(*phases["even"], *both))
    assert "imbalance" not in findings_by_name(data(busy.recording))
