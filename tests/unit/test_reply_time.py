"""The time that a reply takes on its way out, on a scripted clock."""

import pytest

from otel_llm_inference.journal import events
from support.folding import ENGINE
from support.paced import Paced

STEP = 0.02


def ask(run, id, is_unstreamed):
    event = events.RequestReceived(ENGINE, id, id, run.now, None, is_served=True, is_streamed=True, awaits_reply=True)
    event.is_unstreamed, event.is_reply_timed, event.awaits_status = is_unstreamed, True, not is_unstreamed
    run.feed(event, events.RequestQueued(ENGINE, id, "text_completion", 10, None))
    run.admit(id)


def first_step(run):
    run.run(1, STEP)
    run.feed(events.OutputsHandedOn(ENGINE, 0, run.batch[0], [*run.batch], []))


def figures(run):
    """TTFT, duration, TPOT and the time in the server. The span and the histogram agree on TTFT."""
    seen = run.result()
    span, ttft = seen.span("request"), seen.total("gen_ai.server.time_to_first_token")
    assert span["request.time_to_first_token"] == pytest.approx(ttft)
    return ttft, span.seconds, seen.total("gen_ai.server.time_per_output_token"), span["request.time.server"]


@pytest.mark.parametrize("wait", [0.5, 20])
def test_an_unstreamed_reply_that_is_held_back_keeps_its_tpot(wait):
    run = Paced()
    ask(run, "a", is_unstreamed=True)
    first_step(run)
    run.run(4, STEP)
    run.leave()
    run.wait(wait)
    run.feed(events.ServerReplied(ENGINE, ["a"], 200, ended=run.now))
    assert figures(run) == pytest.approx((STEP + wait, 5 * STEP + wait, STEP, wait), abs=1e-3)


def test_tokens_that_were_made_before_the_status_reach_the_client_with_it():
    run = Paced()
    ask(run, "a", is_unstreamed=False)
    first_step(run)
    run.run(2, STEP)
    run.feed(events.ReplyBegan(ENGINE, ["a"]))
    run.run(2, STEP)
    run.leave()
    run.feed(events.ServerReplied(ENGINE, ["a"], 200, ended=run.now))
    assert figures(run) == pytest.approx((3 * STEP, 5 * STEP, 2 * STEP / 4, 2 * STEP), abs=1e-3)


def test_a_sample_that_waits_for_a_longer_one_does_not_blame_the_server():
    run = Paced()
    for id in "short", "long":
        ask(run, id, is_unstreamed=True)
    first_step(run)
    run.leave("short")
    run.run(50, STEP)
    run.leave("long")
    run.wait(0.1)
    run.feed(events.ServerReplied(ENGINE, ["short", "long"], 200, ended=run.now))
    assert [each["request.time.server"] for each in run.result().spans("request")] == pytest.approx([0.1] * 2, abs=1e-3)
