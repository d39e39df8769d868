"""A recording's cap holds for a backlog and for many launches, and what it costs is counted."""

import random

from otel_llm_inference.report.load.selection import Index
from otel_llm_inference.schema import attr
from otel_llm_inference.store import recording_cap
from otel_llm_inference.store.folder import Limits
from unit.report.reporting import data
from unit.store.keeping import Keeper

CAP = 1 << 20
LIMITS = Limits(CAP, keeps_start=True)


def serve(keeper, ids, padding):
    """Each request has that many bytes which do not compress."""
    for id in ids:
        keeper.serve(id, more={attr.RESPONSE_ID: random.Random(id).randbytes(padding).hex()})


def test_a_backlog_larger_than_the_cap_keeps_its_start_its_end_and_its_totals(tmp_path):
    serve(keeper := Keeper(tmp_path, limits=LIMITS), map(str, range(14_000)), padding=64)
    keeper.end()
    assert CAP / 2 < recording_cap.size_of(tmp_path) <= CAP
    assert [each.is_last for each in Index(tmp_path.iterdir()).places].count(True) == 1
    found = data(tmp_path)
    ids = {each["id"] for each in found["requests"]}
    assert (found["totals"]["requests"], {"0", "13999"} <= ids, "2000" in ids) == (14_000, True, False)
    assert "incomplete-data" in [each["name"] for each in found["findings"]]


def test_launches_that_fill_the_cap_keep_their_files_and_a_later_one_is_refused(tmp_path, caplog):
    for launch in range(5):
        serve(keeper := Keeper(tmp_path, f"launch{launch}", LIMITS), [f"request{launch}"], padding=CAP // 5)
        keeper.end()
    assert recording_cap.size_of(tmp_path) <= CAP
    assert sorted(each["id"] for each in data(tmp_path)["requests"]) == ["request0", "request1", "request2"]
    assert "fill --max-megabytes" in caplog.text
