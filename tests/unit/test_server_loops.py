"""When an API server's silence is a stall, on a clock of the test's own."""

import pytest

from otel_llm_inference.journal import events
from support.folding import ENGINE, Fold

SERVER, THREAD = 2, 22
FRAMES = [("app.py", 7, "audit")]


def serving(serves_http=True, **settings):
    fold = Fold(**settings)
    fold.feed(events.LoopLagged(ENGINE, [], THREAD, serves_http), pid=SERVER)
    return fold


def block(fold, seconds):
    since = fold.now
    fold.wait(seconds)
    fold.feed(events.LoopBlocked(ENGINE, THREAD, True, since, FRAMES, False), pid=SERVER)


def test_a_server_in_which_no_thread_can_run_is_stalled():
    fold = serving()
    fold.wait(31)
    assert not fold.read().spans("stall")
    fold.wait(9)
    telemetry = fold.read()
    assert telemetry.span("stall")["stall.kind"] == "server"
    assert telemetry.total("stall.age") == pytest.approx(38, abs=0.2)


@pytest.mark.parametrize(
    "excuse", [events.LoopStopped(THREAD), events.EngineStopping(ENGINE, None), events.ProcessEnding(None)]
)
def test_a_loop_that_the_program_has_stopped_is_not_stalled(excuse):
    fold = serving()
    fold.feed(excuse, pid=SERVER)
    fold.wait(60)
    assert not fold.read().spans("stall")


@pytest.mark.parametrize("has_request", [False, True])
def test_a_program_that_blocks_its_own_loop_stalls_only_its_open_requests(has_request):
    fold = serving(serves_http=False)
    if has_request:
        fold.feed(events.RequestReceived(ENGINE, "open", "open", fold.now, None, is_served=True), pid=SERVER)
    fold.wait(60)
    assert [each["request.ids"] for each in fold.read().spans("stall")] == [["open"]] * has_request


@pytest.mark.parametrize(("seconds", "limit", "count"), [(10, 30, 1), (2, 30, 0), (10, 0, 0)])
def test_a_server_that_is_killed_before_the_limit_was_stalled_if_it_had_long_been_blocked(seconds, limit, count):
    fold = serving(stall_seconds=limit)
    block(fold, seconds)
    fold.exporter.process_ended(SERVER, fold.now)
    telemetry = fold.read()
    assert [(it.seconds, it["code.function.name"]) for it in telemetry.spans("stall")] == [(seconds, "audit")] * count
    assert telemetry.total("stall.age") == 0


def test_a_frozen_launch_is_no_stall():
    fold = serving()
    fold.exporter.was_frozen(fold.now, fold.now + 59 * 10**9)
    fold.wait(60)
    assert not fold.read().spans("stall")


def test_a_shorter_block_is_a_slowdown_with_its_line_and_only_this_servers_requests():
    fold = serving()
    for pid in SERVER, SERVER + 1:
        fold.feed(events.RequestReceived(ENGINE, f"at-{pid}", None, fold.now, None, is_served=True), pid=pid)
    block(fold, 3)
    fold.feed(events.LoopLagged(ENGINE, [3 * 10**9], THREAD, True), pid=SERVER)
    fold.wait(2)
    span = fold.read().span("slowdown")
    assert (span["code.function.name"], span["request.ids"]) == ("audit", [f"at-{SERVER}"])
