"""A pause that leaves a step in flight, whose result is read only after the next one has been launched."""

import pytest

from otel_llm_inference.journal import events
from support.folding import ENGINE, Fold


def test_it_is_a_wait_and_no_slowdown():
    fold = Fold()

    def launch(number, *more):
        fold.feed(events.StepScheduled(ENGINE, number, 1, ["only"] * (number == 1), (), 0, 1), *more)
        start = fold.now
        fold.wait(0.001)
        fold.feed(events.StepExecuted(ENGINE, number, 0, start, fold.now, None))

    fold.arrive("only")
    launch(1)
    for number in range(2, 100):
        if number == 80:
            fold.feed(events.QueuesChanged(ENGINE, 1, 0, is_resting=True))
            fold.wait(8)
        launch(number, events.QueuesChanged(ENGINE, 1, 0))
        fold.wait(0.009)
        fold.feed(events.StepCompleted(ENGINE, number - 1, 1, arrived=fold.now))
    fold.feed(events.RequestFinished(ENGINE, "only", "length", 98, 107), events.QueuesChanged(ENGINE, 0, 0))
    fold.wait(5)
    telemetry = fold.read()
    assert not telemetry.spans("slowdown")
    assert telemetry.span("request")["request.time.queue.other"] == pytest.approx(8, abs=0.02)
    assert telemetry.span("request")["request.time.decode"] == pytest.approx(0.98, abs=0.02)
