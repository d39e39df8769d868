"""SGLang in several processes, with mixed steps and a pause that retracts every request."""

import json

import pytest

from support import sglang_runs
from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("size", ["tp_size", "dp_size"])
def test_two_ranks(tmp_path, size):
    variables = sglang_runs.variables("truth") | {
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
        "SGLANG_NCCL_SO_PATH": "none",  # torch brings NCCL, which SGLang would try on the CPU
        "OTEL_LLM_INFERENCE_STALL_SECONDS": 5,
    }
    run = Launch(
        tmp_path, ["python", PROGRAMS / "sglang_ranks.py", json.dumps({size: 2})], "sglang", variables
    ).finish()
    ours, theirs = sglang_runs.steps_in(sglang_runs.journals_in(tmp_path)), sglang_runs.truth(tmp_path)
    copies, telemetry = 2 if size == "tp_size" else 1, run.telemetry
    assert sorted(map(json.dumps, map(in_order, ours * copies))) == sorted(map(json.dumps, map(in_order, theirs)))
    assert telemetry.total("tokens", {"token.type": "output"}) == sum(each["completion_tokens"] for each in run.result)
    assert telemetry.total("preemptions") == sum(each["num_retractions"] for each in run.result) > 0
    assert len(telemetry.points("step.rank_time")) == len(telemetry.spans("model.load")) == 2
    assert len(telemetry.spans("request")) == len(run.result)
    assert not telemetry.spans("stall") + telemetry.spans("crash")


def in_order(step):
    return step | {"pages": sorted(step["pages"].items())}
