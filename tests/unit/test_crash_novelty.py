"""What a crash says was new in the fatal step."""

import pytest

from otel_llm_inference.journal import events
from otel_llm_inference.patching import errors
from support.folding import ENGINE, Fold

CHATS = [f"chat-{at}" for at in range(5)]


def crash_after(options_of_chats, joining):
    """`joining` has the sampling options and the prefill of each request that is new in the fatal step."""
    fold = Fold()
    fold.arrive(*CHATS)
    fold.feed(*(events.SamplingDescribed(ENGINE, id, **options) for id, options in options_of_chats.items()))
    fold.step(len(CHATS), joined=CHATS)
    fold.step(len(CHATS))
    fold.arrive(*joining)
    fold.feed(*(events.SamplingDescribed(ENGINE, id, **asked) for id, (asked, _) in joining.items() if asked))
    prefills = {id: tokens for id, (_, tokens) in joining.items()}
    size, tokens = len(CHATS) + len(joining), sum(prefills.values())
    fold.feed(events.StepScheduled(ENGINE, 3, size, list(joining), [], tokens, len(CHATS), 0, prefills))
    fold.feed(events.StepExecuted(ENGINE, 3, 0, fold.now, fold.now + 1, ("KeyError", "", "(raised at a.py:1)")))
    fold.feed(events.EngineStopping(ENGINE, "RuntimeError", "", "Worker failed"))
    return fold.read().span("crash")


def test_an_option_that_no_step_has_had_comes_before_a_longer_prefill():
    crash = crash_after({}, {"long": ({}, 3000), "odd": ({"prompt_logprobs": 5}, 10)})
    assert crash["request.ids"][:2] == ["odd", "long"]
    assert crash["crash.untried_options"] == ["prompt_logprobs"]
    assert "prompt_logprobs=5" in crash["crash.unusual"][0]
    assert "3,015 tokens and 7 requests, against at most 5 and 5" in crash["crash.unusual"][-1]
    assert (crash["error.type"], crash["crash.error_message"]) == ("KeyError", "(raised at a.py:1)")


def test_an_option_that_earlier_steps_survived_is_not_called_untried():
    crash = crash_after({"chat-3": {"logprobs": 2}}, {"new": ({"logprobs": 2}, 10)})
    assert crash["request.ids"][:2] == ["new", "chat-3"]
    assert crash.get("crash.untried_options") is None


def test_a_step_like_those_before_it_blames_nobody():
    crash = crash_after({id: {"has_penalties": True} for id in CHATS}, {})
    assert crash["crash.unusual"] == ["No request in step 3 had just joined the batch or was still in prefill."]


@pytest.mark.parametrize(("kind", "has_size"), [("OutOfMemoryError", True), ("ValueError", False)])
def test_a_steps_error_keeps_no_value_but_the_size_of_a_refused_allocation(kind, has_size):
    try:
        raise type(kind, (Exception,), {})(" ".join(["Tried", "to", "allocate", "1.50", "GiB", "for", str([4111, 7])]))
    except Exception as error:
        _, _, message = errors.while_serving(error)
    assert ("1.50" in message, "4111" in message) == (has_size, False)
