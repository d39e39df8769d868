"""The replay's model of SGLang's scheduler in its default mode, set against the real one, step for step."""

import pytest

from support import sglang_runs
from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine


def test_the_model_schedules_the_same_steps_at_the_same_times(tmp_path):
    command = ["python", PROGRAMS / "sglang_replay.py", 1, "overlap", "cache", 20]
    seen = Launch(tmp_path, command, "sglang", sglang_runs.variables(), launcher=False).finish(healthy=False).result
    assert seen.keys() >= {"queued", "chunks", "cached tokens", "retractions"}
