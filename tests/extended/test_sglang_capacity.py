"""The hits that are projected for other sizes of SGLang's pool, against runs with those sizes."""

import pytest

from support import sglang_runs
from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine
POOL = 1024


def test_projected_hits_are_those_of_a_rerun(tmp_path):
    runs = {}
    for factor in "1", "0.5", "2", "4":
        (folder := tmp_path / factor).mkdir()
        command = ["python", PROGRAMS / "sglang_offline.py", int(POOL * float(factor)), "chats"]
        runs[factor] = Launch(folder, command, "sglang", sglang_runs.variables()).finish()
    prompts = sum(each["prompt_tokens"] for each in runs["1"].result.values())
    errors = {}
    for factor, run in runs.items():
        real = sum(each["cached_tokens"] for each in run.result.values())
        projected = runs["1"].telemetry.total("kv_cache.projected_hits", {"capacity.factor": factor})
        print(f"{factor}: projected {projected / prompts:.1%}, real {real / prompts:.1%}")
        errors[factor] = abs(projected - real) / prompts
    assert max(errors.values()) < 0.05, errors


def test_another_eviction_policy_has_evictions_but_no_projection(tmp_path):
    variables = sglang_runs.variables("truth") | {"EVICTION_POLICY": "lfu"}
    run = Launch(tmp_path, ["python", PROGRAMS / "sglang_offline.py", POOL, "chats"], "sglang", variables).finish()
    assert run.telemetry.total("kv_cache.evictions") == sglang_runs.truth(tmp_path)[-1]["evictions"] > 0
    assert not run.telemetry.points("kv_cache.projected_hits")
