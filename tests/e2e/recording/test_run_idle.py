"""An idle engine's recording stays as it is."""

import sys

from e2e.recording.running import exports, run
from support.launching import PROGRAMS
from unit.report.reporting import data


def test_exports_that_say_nothing_new_are_left_out(tmp_path):
    code = "serve(['a']); time.sleep(2); serve(['b'])"
    run(
        tmp_path,
        "--out",
        "out",
        "--",
        sys.executable,
        PROGRAMS / "toy_engine.py",
        code,
        env={"OTEL_METRIC_EXPORT_INTERVAL": "25"},
    )
    assert 2 < len(list(exports(tmp_path / "out", "metrics"))) < 20
    found = data(tmp_path / "out")
    assert (found["healthy"], found["totals"]["steps"]) == (True, 40)
    assert found["latency"]["inter_token_latency"]["source"] == "fine histogram"
