"""The findings about drafts, runaway answers and NaNs, on made-up recordings that a short run cannot give."""

import random

import pytest

from otel_llm_inference.report.analysis.advisor import Advisor
from otel_llm_inference.report.analysis.explanation import Explainer
from otel_llm_inference.report.load import reading
from unit.report.reporting import data, missing, point, report, said, span, write


def stretch(at, acceptance, batch=4, requests=12, longer=1.0):
    """Ten seconds with four drafts a request and step, which make a step so many times as long."""
    decodes = 400 * batch
    accepted = round(4 * decodes * acceptance)
    counts = {"steps": 400, "requests": requests, "decodes": decodes, "drafted_tokens": 4 * decodes}
    counts |= {
        "accepted_tokens": accepted,
        "seconds_on": decodes * longer / 50,
        "seconds_off": (decodes + accepted) / 50,
    }
    known = {f"speculation.{name}": value for name, value in counts.items()}
    return span("speculation", 10 * at, 10 * at + 10, known | {"step.number": 1 + 400 * at})


def answer(id, reason="length", **more):
    known = {"request.id": id, "gen_ai.response.finish_reasons": [reason], "gen_ai.usage.output_tokens": 1000}
    return span("request", 0, 1, known | {f"request.{name}": value for name, value in more.items()})


def finding(folder, name, *items):
    return next((each for each in data(write(folder, *items))["findings"] if each["name"] == name), None)


def test_a_drop_that_has_ended_is_placed_and_needs_no_restart(tmp_path):
    rates = [0.7] * 5 + [0.1] * 3 + [0.7] * 4
    found = finding(tmp_path, "speculation", *(stretch(at, rate) for at, rate in enumerate(rates)))
    assert not missing(found["summary"], "70%", "10%", "2,001", "2.7")
    assert "until" in said(found)
    assert "restart" not in found["advice"]


def test_a_drafter_that_has_broken_is_judged_without_the_stretch_in_which_it_fell(tmp_path):
    rates = [0.7] * 5 + [0.3, 0]
    found = finding(tmp_path, "speculation", *(stretch(at, rate, longer=1.2) for at, rate in enumerate(rates)))
    assert "turn speculation off" in found["advice"]


@pytest.mark.parametrize("seed", range(5))
def test_prompts_that_differ_much_in_acceptance_are_no_drop(tmp_path, seed):
    draw = random.Random(seed)
    stretches = [stretch(at, draw.choice([0.1, 0.8]), batch=1, requests=2) for at in range(300)]
    assert finding(tmp_path, "speculation", *stretches) is None


@pytest.mark.parametrize(("left", "is_drop"), [(48, False), (64, True)])
def test_the_slow_requests_that_a_burst_leaves_behind_are_no_drop(tmp_path, left, is_drop):
    found = finding(tmp_path, "speculation", stretch(0, 0.5, 64, 64), stretch(1, 0.2, left, left))
    assert bool(found) == is_drop


def test_a_loss_that_other_batches_win_back_does_not_advise_turning_speculation_off(tmp_path):
    small = [stretch(at, 0.5, 16, 40) for at in range(20)]
    found = finding(tmp_path, "speculation", *small, stretch(20, 0.5, 64, 200, longer=4))
    assert found["severity"] == "note"
    assert "turn speculation off" not in found["advice"]


@pytest.mark.parametrize(
    ("stopped", "nans", "severity", "advice"),
    [
        (0, {}, "warning", "eos_token_id"),
        (30, {}, "note", "may loop"),
        (0, {"corrupted_step": 4}, "warning", "NaNs first"),
    ],
)
def test_the_advice_for_runaway_answers_follows_their_cause(tmp_path, stopped, nans, severity, advice):
    answers = [answer(f"long{at}", runaway=True, **nans) for at in range(4)]
    answers += [answer(f"short{at}", "stop") for at in range(stopped)]
    points = point("tokens", 1000 * len(answers), {"token.type": "output"})
    found = finding(tmp_path, "runaway-output", *answers, points)
    assert found["severity"] == severity
    assert advice in found["advice"]


def test_the_advice_for_one_runaway_answer_does_not_go_through_all_the_others(tmp_path):
    """The page asks it for each of them, and with an unknown stop token that is every request."""
    recorded = reading.read([write(tmp_path, *(answer(f"long{at}", runaway=True) for at in range(4)))])
    explainer, (first, second, *_) = Explainer(Advisor(recorded)), recorded.requests
    assert "eos_token_id" in (advice := explainer.advice(first))
    recorded.requests = None
    assert explainer.advice(second) == advice


@pytest.mark.parametrize(("settings", "code"), [(["compute_nans_in_logits=True"], 0), (["dtype=auto"], 1)])
def test_a_gate_on_nans_fails_if_nothing_counted_them(tmp_path, settings, code):
    path = write(tmp_path, span("startup", 0, 1, {"engine.settings": settings}), answer("one", "stop"))
    assert report("--fail-on", "corrupted-output", path).exit_code == code


def test_a_servers_long_ids_leave_room_for_the_lengths_of_a_corrupted_request(tmp_path):
    id = "chatcmpl-aa12fa9aa975dbf3-a44f7d3d"
    known = {"corrupted.requests": 1, "corrupted.ids": [id], "request.ids": [id], "step.number": 7}
    known |= {"request.prompt_tokens": [2000], "request.generated_tokens": [900]}
    found = finding(tmp_path, "corrupted-output", span("corrupted_output", 0, 1, known))
    assert f"{id} (2,000 prompt and 900 output tokens)." in said(found)
