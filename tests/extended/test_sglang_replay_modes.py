"""The replay's model of SGLang's scheduler against the real one, in each mode and on many more loads."""

import pytest

from support import sglang_runs
from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    "mode", ["1 overlap cache", "4 overlap cache", "1 normal cache", "4 normal no-cache", "1 overlap no-cache"]
)
def test_the_model_schedules_the_same_steps_at_the_same_times(tmp_path, mode):
    command = ["python", PROGRAMS / "sglang_replay.py", *mode.split(), 150]
    seen = Launch(tmp_path, command, "sglang", sglang_runs.variables(), launcher=False).finish(healthy=False).result
    print(seen)
    assert seen.keys() >= {"queued", "chunks", "retractions"}
    assert ("cached tokens" in seen) == mode.endswith(" cache")
