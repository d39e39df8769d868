"""Requests whose scheduler speaks late, and engines that have been replaced."""

import pytest

from otel_llm_inference.journal import events
from otel_llm_inference.state.requests import open_requests as requests
from support.folding import ENGINE, Fold

DURATION = "gen_ai.server.request.duration"


def give_up(run, id, flags="01"):
    run.feed(events.RequestReceived(ENGINE, id, id, run.now, {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-{flags}"}))
    run.wait(0.5)
    run.feed(events.RequestAnswered(ENGINE, id, "abort", None))


def wait(run, seconds):
    for _ in range(seconds):
        run.wait(1)


@pytest.mark.parametrize("is_in_a_step", [True, False])
@pytest.mark.parametrize("seconds", [10, 400])
@pytest.mark.parametrize(("flags", "traces"), [("01", ["ab" * 16]), ("00", [])])
def test_a_request_that_its_scheduler_sees_late_is_one_request(is_in_a_step, seconds, flags, traces):
    run = Fold()
    if is_in_a_step:
        run.feed(events.StepScheduled(ENGINE, 1, 1, ["other"], (), 1, 0))
    give_up(run, "a", flags)
    wait(run, seconds)
    run.feed(events.RequestQueued(ENGINE, "a", "text_completion", 10, None))
    run.feed(events.RequestFinished(ENGINE, "a", "abort", 0, 0))
    seen = run.read()
    assert [span.trace_id for span in seen.spans("request")] == traces
    assert (seen.samples(DURATION), seen.total(DURATION)) == (1, 0.5)


def test_a_request_given_up_in_a_long_step_keeps_its_story():
    run = Fold()
    run.feed(events.RequestReceived(ENGINE, "a", "a", run.now, None))
    run.arrive("a")
    run.feed(events.StepScheduled(ENGINE, 1, 1, ["a"], (), 10, 0))
    run.wait(1)
    run.feed(events.RequestAnswered(ENGINE, "a", "abort", None))
    wait(run, 60)
    run.feed(events.StepCompleted(ENGINE, 1, 1), events.RequestFinished(ENGINE, "a", "abort", 1, 10))
    seen = run.read()
    assert (seen.span("request").seconds, seen.span("request")["request.last_step"]) == (1, 1)
    assert seen.span("request.prefill").seconds == 1
    assert seen.samples("gen_ai.server.time_to_first_token") == 0


def test_a_scheduler_that_hangs_for_good_holds_no_request_back_for_good():
    run = Fold()
    run.feed(events.StepScheduled(ENGINE, 1, 1, ["other"], (), 1, 0))
    give_up(run, "a")
    wait(run, 301)
    assert run.read().span("request")["request.id"] == "a"


def test_requests_of_a_scheduler_on_another_host_are_forgotten(monkeypatch):
    monkeypatch.setattr(requests, "MAX_UNQUEUED", 3)
    run = Fold()
    for id in "abcdefgh":
        give_up(run, id)
    wait(run, 4)
    assert (len(run.read().spans("request")), run.read().samples(DURATION)) == (8, 0)
    for id in "ah":  # one that is remembered is no new request
        run.feed(events.RequestQueued(ENGINE, id, "text_completion", 10, None))
        run.feed(events.RequestFinished(ENGINE, id, "abort", 0, 0))
    assert [len(run.read().spans("request", {"request.id": id})) for id in "ah"] == [2, 1]


def test_a_session_with_no_front_end_here_leaves_out_what_only_that_knows():
    run = Fold()
    run.feed(events.RequestQueued(ENGINE, "a", "text_completion", 10, 5, is_session=True))
    run.feed(events.RequestFinished(ENGINE, "a", "abort", 5, 40))
    told = run.read().span("request").attributes
    assert not {"gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens", "gen_ai.response.finish_reasons"} & {*told}


@pytest.mark.parametrize(
    ("story", "reported"),
    [
        ("+a -a wait", {0}),
        ("+a -a +b", {1}),
        ("+a +b wait", {0, 1}),
        ("+a +b -a wait -b wait", {1}),
        ("+a +b -b wait", {0, 1}),
        ("+a +b -a -b wait", {0, 1}),
    ],
)
def test_an_ended_engines_pool_and_queues_go_once_a_later_one_has_taken_over(story, reported):
    run = Fold()
    for event in story.split():
        key = event[1:].replace("a", ENGINE)
        if event == "wait":
            wait(run, 5)
        elif event[0] == "+":
            run.feed(events.EngineSeen(key, key, "toy", "1", "model"))
            run.feed(events.PoolChanged(key, "device", 0, 0, 9, 0), events.QueuesChanged(key, 0, 0))
        else:
            run.feed(events.EngineStopping(key, None))
        run.wait(0.1)
    for name in "kv_cache.limit", "kv_cache.usage", "request.active":
        assert {point["engine.index"] for point in run.read().points(name)} == reported
