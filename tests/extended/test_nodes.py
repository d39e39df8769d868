"""`--nnodes 2` on loopback: each node is a launch of its own, as on two hosts."""

import json

import pytest

from extended import ranks
from support.launching import Launch, free_port
from support.rig.rig_engine import MODEL

pytestmark = pytest.mark.engine


def test_a_rank_on_another_node_reports_by_itself_and_raises_no_alarm(tmp_path):
    shared = {"tensor_parallel_size": 2, "nnodes": 2, "master_addr": "127.0.0.1", "master_port": free_port()}
    shared |= {"distributed_executor_backend": "mp"}
    options = {"truth": str(tmp_path), "buckets": [1, 2, 4], "compile_seconds": 0, "step_ms": 5, "slow_rank": 1}
    command = ["vllm", "serve", MODEL, "--headless", "--node-rank=1", "--skip-tokenizer-init", "--enforce-eager"]
    command += ["--dtype=float32", "--block-size=32", "--max-model-len=1024", "--worker-cls=rig_ranks.RankWorker"]
    command += [f"--additional-config={json.dumps(options)}", *(f"--{key}={value}" for key, value in shared.items())]
    (tmp_path / "second").mkdir()

    def rank_times():
        return second.telemetry.history("step.rank_time", {"rank": 1})

    with Launch(tmp_path / "second", command, "vllm") as second:
        first = ranks.launch(tmp_path, shared)
        second.wait_for(lambda: second.telemetry.spans("step.rank", {"step.number": 30}), "its slow step")
        second.wait_for(lambda: any(point.value >= 0.025 * ranks.OUTPUT for point in rank_times()), "its time")
    ranks.check_tokens_count_once(first, engines=1)
    root = first.telemetry.span("startup")
    assert (root.get("ranks.silent"), root["ranks.remote"]) == (None, ["rank 1"])
    assert not [line for line in first.log + second.log if "No telemetry" in line]
    load = second.telemetry.span("model.load")
    assert (load["rank"], load.parent_id) == (1, second.telemetry.span("startup").id)
    assert not second.telemetry.points("tokens") + second.telemetry.points("step.duration")
