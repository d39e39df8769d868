"""`compare` reads less of each request and runs fewer detectors than `report`, and loses nothing by it."""

import pytest

from otel_llm_inference.report.analysis import comparison, findings, objectives
from otel_llm_inference.report.analysis.finding import GRAVEST
from otel_llm_inference.report.load import reading
from otel_llm_inference.report.output.comparison import as_json
from unit.report.reporting import RECORDING, SAMPLES, span, write


@pytest.mark.parametrize("other", ["recording-v2", "recording-with-parts", "tuning/chats", "tuning/short-of-blocks"])
def test_a_comparison_needs_no_details(other):
    def compared(has_details):
        runs = (reading.read([each], has_details=has_details) for each in (RECORDING, SAMPLES / other))
        return as_json(comparison.compare(*runs, [*map(objectives.parse, ["ttft.p95=30ms", "tpot.p50=9ms"])]))

    assert compared(False) == compared(True)


def test_every_one_of_the_gravest_findings_is_looked_for(tmp_path):
    failed = {"error.type": "RuntimeError", "kv_cache.blocks": 3}
    path = write(tmp_path, *(span(name, 1, 2, failed) for name in ("crash", "startup", "stall", "kv_cache.retained")))
    assert tuple(each.name for each in findings.gravest(reading.read([path], has_details=False))) == GRAVEST
