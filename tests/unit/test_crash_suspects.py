"""Which steps a crash is laid to, when the next step was launched before the device had finished the last."""

import pytest

from otel_llm_inference import device_faults
from otel_llm_inference.journal import events
from support.folding import ENGINE, Fold

FAULT = "illegal memory access"


def two_in_flight(error):
    """Step 2 is on the device, and step 3 adds a request. `error` is that of step 3's launch."""
    fold = Fold()
    fold.arrive("a", "b")
    fold.step(1, joined=["a"])
    for number, joined, prefills, failure in (2, [], {}, None), (3, ["b"], {"b": 10}, error):
        fold.feed(events.StepScheduled(ENGINE, number, number - 1, joined, [], 10 * len(joined), 1, 0, prefills))
        fold.wait(0.001)
        fold.feed(events.StepExecuted(ENGINE, number, 0, fold.now - 1000, fold.now, failure))
    return fold


@pytest.mark.parametrize("launch_error", [("AcceleratorError", FAULT), None], ids=["in the launch", "in the wait"])
@pytest.mark.parametrize("has_core", [True, False], ids=["in an engine core", "in the program"])
def test_a_device_fault_is_laid_first_to_the_oldest_step_on_the_device(launch_error, has_core):
    fold = two_in_flight(launch_error)
    fault = "" if launch_error else FAULT
    if has_core:
        fold.feed(events.EngineStopping(ENGINE, "AcceleratorError", fault))
    else:
        fold.feed(events.ProcessEnding("AcceleratorError", fault))
        fold.exporter.process_ended(1, fold.now)
    crash = fold.read().span("crash")
    assert (crash["step.number"], crash["request.ids"], crash["crash.device_fault"]) == (2, ["a"], FAULT)
    assert (crash["crash.suspect_steps"], crash["crash.suspect_batches"]) == ([2, 3], ["a", "b, a"])


def test_a_step_whose_result_came_is_cleared():
    fold = two_in_flight(("AcceleratorError", FAULT))
    fold.feed(events.StepCompleted(ENGINE, 2, 1), events.EngineStopping(ENGINE, "RuntimeError", FAULT))
    crash = fold.read().span("crash")
    assert (crash["step.number"], crash.get("crash.suspect_steps")) == (3, None)


def test_with_a_draft_model_the_last_step_whose_result_came_is_a_suspect_too():
    fold = two_in_flight(("AcceleratorError", FAULT))
    fold.feed(events.EngineDescribed(ENGINE, "settings", {"num_speculative_tokens": 3}))
    fold.feed(events.StepCompleted(ENGINE, 2, 1), events.EngineStopping(ENGINE, "RuntimeError", FAULT))
    assert fold.read().span("crash")["crash.suspect_steps"] == [3, 2]


def test_an_ordinary_error_stays_with_its_own_step():
    fold = two_in_flight(("KeyError", ""))
    fold.feed(events.EngineStopping(ENGINE, "KeyError"))
    crash = fold.read().span("crash")
    assert (crash["step.number"], crash.get("crash.suspect_steps"), crash.get("crash.device_fault")) == (3, None, None)


def test_a_process_that_dies_without_a_word_is_laid_to_the_step_it_was_launching_and_then_to_those_on_the_device():
    fold = two_in_flight(None)
    fold.feed(events.StepScheduled(ENGINE, 4, 2, [], [], 0, 2))
    fold.exporter.process_ended(1, fold.now)
    assert fold.read().span("crash")["crash.suspect_steps"] == [4, 2, 3]


def test_a_fault_is_found_behind_the_error_that_wraps_it_and_nothing_else_is_kept():
    wrapper = ValueError("the step failed")
    wrapper.__cause__ = RuntimeError(f"Triton Error [CUDA]: an {FAULT} was encountered for [5, 77]")
    assert device_faults.behind(wrapper) == FAULT
    wrapper.__cause__ = wrapper
    assert device_faults.behind(wrapper) == ""
