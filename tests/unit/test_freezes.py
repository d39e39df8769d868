"""Time in which the reporter was frozen with the engine is no evidence against the engine."""

import time
from unittest.mock import Mock

import pytest

from otel_llm_inference.journal import events
from otel_llm_inference.journal.folder import Journals
from otel_llm_inference.reporter.follower import Follower
from otel_llm_inference.schema import attr
from support.folding import ENGINE, Fold
from support.paced import Paced


def freeze(run, seconds):
    run.exporter.was_frozen(run.now, run.now + seconds * 10**9)
    run.wait(seconds)


@pytest.fixture(params=["step", "starved"])
def at_work(request):
    run = Fold()
    run.arrive("a")
    run.feed(events.QueuesChanged(ENGINE, 1, 0))
    if request.param == "step":
        run.feed(events.StepScheduled(ENGINE, 1, 1, ["a"], [], 10, 0))
    return run


def test_a_freeze_is_no_stall_and_a_hang_that_spans_two_is_found(at_work):
    for _ in range(2):
        at_work.wait(14)
        freeze(at_work, 3600)
    assert at_work.read().total("stalls") == 0
    at_work.wait(3)
    telemetry = at_work.read()
    assert (telemetry.total("stalls"), telemetry.total("stall.age")) == (1, 31)
    assert telemetry.span("stall").error.endswith("for 31 s")


def test_time_in_which_only_the_reporter_was_stopped_still_counts(at_work):
    at_work.exporter.was_frozen(at_work.now, at_work.now + 40 * 10**9)
    for _ in range(400):
        at_work.now += 10**8
        at_work.feed(events.LoopLagged(ENGINE, [1]), pid=2)
    at_work.wait(0)
    assert at_work.read().total("stalls") == 1


@pytest.mark.parametrize("prefills", [{}, {"b": 5000}])
def test_a_step_that_a_freeze_held_up_is_a_slowdown_of_a_stopped_process(prefills):
    run = Paced()
    run.join("a")
    run.join("b", 5000)
    run.run(20)
    number = run.launch(prefills=prefills)
    freeze(run, 9)
    run.wait(0.02)
    run.pick_up(number)
    slowdown = run.result().span("slowdown")
    assert (slowdown["slowdown.cause"], slowdown[attr.WAS_STOPPED]) == ("cpu_contention", True)
    assert slowdown["slowdown.lost_seconds"] == pytest.approx(9)


def finished_with_blocks(lease_seconds):
    run = Fold()
    run.feed(events.PoolChanged(ENGINE, "device", 3, 0, 6, 0))
    run.arrive("a")
    if lease_seconds:
        run.feed(events.RequestSplit(ENGINE, "a", "prefill", None, lease_seconds=lease_seconds))
    run.feed(events.BlocksChanged(ENGINE, counts={"a": (3, 0, 0)}), events.RequestFinished(ENGINE, "a", "stop", 1, 1))
    return run


def test_a_freeze_is_no_leak():
    run = finished_with_blocks(0)
    freeze(run, 3600)
    run.wait(4)
    assert (run.read().total("kv_cache.retained.age"), run.read().spans("kv_cache.retained")) == (4, [])
    run.wait(2)
    assert run.read().span("kv_cache.retained")["request.id"] == "a"


@pytest.mark.parametrize(
    ("renews", "seconds", "expired"), [(False, 29, 0), (False, 31, 1), (True, 39, 0), (True, 41, 1)]
)
def test_a_freeze_uses_up_no_lease(renews, seconds, expired):
    run = finished_with_blocks(30)
    freeze(run, 3600)
    if renews:
        run.feed(events.LeasesRenewed(ENGINE, {"a": 40}))
    run.wait(seconds)
    run.feed(events.BlocksChanged(ENGINE, counts={"a": (0, 0, 0)}))
    assert run.read().total("kv_cache.expired_leases") == expired


def test_a_request_that_has_ended_on_one_side_waits_out_a_freeze_for_the_other():
    run = Fold()
    run.feed(events.RequestReceived(ENGINE, "a", "a", run.now, None))
    run.arrive("a")
    run.feed(events.RequestFinished(ENGINE, "a", "stop", 1, 1))
    freeze(run, 3600)
    assert not run.read().spans("request")
    run.feed(events.RequestAnswered(ENGINE, "a", "stop", 1))
    assert run.read().span("request").error is None


def test_the_follower_tells_of_a_freeze_before_it_ticks(tmp_path, monkeypatch):
    now, exporter = 10**12, Mock()
    monkeypatch.setattr(time, "monotonic_ns", lambda: now)
    follower = Follower(Journals(tmp_path), exporter)
    for seconds in 0, 0.2, 60:
        now += round(seconds * 1e9)
        exporter.reset_mock()
        follower.poll()
        calls = [name for name, *_ in exporter.method_calls if name in ("was_frozen", "tick")]
        assert calls == ["was_frozen"] * (seconds == 60) + ["tick"]
    exporter.was_frozen.assert_called_once_with(now - 59_800_000_000, now)
