"""What goes wrong between a prefill and a decode node. tests/extended has two real engines."""

import pytest

from unit.report.reporting import data, report, said, span, write


def halves(id, lease=0.1, pause=0.0, has_decoder=True, **decoded):
    known = {"request.id": id, "engine.role": "prefill", "request.time.prefill": 1.0, "gen_ai.usage.input_tokens": 300}
    first = span("request", 0, 1, known)
    kept = {"kv_cache.blocks": 10, "kv_cache.lease_expired": lease >= 6}
    yield from (first, span("request.prefill", 0, 1, parent=first), span("request.kv_lease", 1, 1 + lease, kept, first))
    if has_decoder:
        known = {"request.id": f"{id}-decode", "engine.role": "decode", "request.remote_request_id": id}
        known |= {"gen_ai.usage.input_tokens": 300, "request.transferred_tokens": 299, "request.time.decode": 1.0}
        second = span("request", 1 + pause, 2 + pause, known | {f"request.{key}": it for key, it in decoded.items()})
        yield from (second, span("request.kv_transfer", 1 + pause, 1.1 + pause, parent=second))


@pytest.mark.parametrize(
    ("scene", "expected"),
    [
        ({}, {}),
        ({"lease": 6, "has_decoder": False}, {"expired-lease": "warning"}),
        ({"lease": 6, "pause": 11}, {"expired-lease": "error", "slow-server": "note"}),
        ({"transferred_tokens": 0, "recomputed_tokens": 299}, {"failed-transfer": "warning"}),
        ({"transferred_tokens": 288, "recomputed_tokens": 11}, {}),
    ],
)
def test_kv_that_does_not_cross_is_never_healthy(tmp_path, scene, expected):
    found = data(write(tmp_path, *halves("a", **scene)))
    assert {each["name"]: each["severity"] for each in found["findings"]} == expected
    assert all("between the prefill" in said(each) for each in found["findings"] if each["name"] == "slow-server")


def test_an_unread_prefill_is_not_a_quick_success(tmp_path):
    path = write(tmp_path, *halves("served"), *halves("lost", lease=6, has_decoder=False))
    found = data(path, "--slo", "duration.p95=10s")
    assert (found["latency"]["duration"]["mean"], found["goodput"]["share"]) == (2, 0.5)
    assert "slo" in {each["name"] for each in found["findings"]}
    assert "1 never read by a decode node" in report(path).stdout
