"""More requests than there is time or room to trace."""

import pytest

from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine
SPANS_A_REQUEST = 4


def test_a_burst_leaves_the_totals_exact_and_what_is_shed_is_counted(tmp_path):
    run = Launch(tmp_path, ["python", PROGRAMS / "burst.py"]).finish(healthy=False)
    seen = run.telemetry
    assert run.result == {
        "requests": seen.samples("gen_ai.server.request.duration"),
        "steps": seen.samples("step.duration"),
        **{kind: seen.total("tokens", {"token.type": kind}) for kind in ("input", "output")},
    }
    assert seen.samples("gen_ai.server.time_to_first_token") == run.result["requests"] == 20_000
    shed = seen.total("dropped", {"dropped.reason": "queue_full"})
    arrived = sum(span.name.startswith("llm_inference.request") for span in seen.all_spans)
    assert arrived == SPANS_A_REQUEST * len(seen.spans("request")) == SPANS_A_REQUEST * 20_000 - shed
    assert seen.total("dropped") == shed + seen.total("dropped", {"dropped.reason": "rate_cap"})
    assert len([line for line in run.log if "WARNING" in line]) == bool(shed)
