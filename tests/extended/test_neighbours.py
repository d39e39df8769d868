"""A neighbour's images and logprobs are interference, on real vLLM with a real LLaVA processor.

The truth is what the worker's stand-in device charged. The figures hold on a machine that is otherwise quiet.
"""

import json

import pytest

from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine
PACE = {"step_ms": 40, "token_us": 100, "image_ms": 250, "logprobs_ms": 20, "is_async": True}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neighbours")
    options = {"async_scheduling": True, "additional_config": PACE | {"truth": str(folder)}}
    run = Launch(folder, ["python", PROGRAMS / "vllm_neighbours.py", json.dumps(options)], "vllm").finish()
    run.steps = list(zip(run.truth()["batches"], run.truth()["added"], strict=True))
    run.requests = {span["request.id"].rpartition("-")[0]: span for span in run.telemetry.spans("request")}
    return run


def added(run, request, is_own):
    """The seconds that the request itself, or else all others, added to its steps."""
    id = request["request.id"]
    kinds = [kind for batch, by_kind in run.steps if id in batch for kind in by_kind.values()]
    return sum(seconds for kind in kinds for who, seconds in kind.items() if (who == id) == is_own)


def test_nothing_is_a_slowdown(run):
    lost = sum(each["slowdown.lost_seconds"] for each in run.telemetry.spans("slowdown"))
    assert lost < run.telemetry.total("step.duration") / 1000


@pytest.mark.parametrize(
    ("victim", "culprit", "sequences", "work", "deed"),
    [
        ("beside-images", "album-", [1, 1, 1], "encoder", "had images or other media encoded"),
        ("beside-logprobs", "_scorer", [8], "logprobs", "asked for logprobs"),
    ],
)
def test_a_victim_names_its_neighbours_and_what_they_did(run, victim, culprit, sequences, work, deed):
    request = run.requests[victim]
    assert request["request.time.interference"] == pytest.approx(added(run, request, is_own=False), rel=0.1)
    assert all(culprit in id for id in request["request.delayed_by.ids"])
    assert request["request.delayed_by.work"] == [work] * len(sequences)
    assert request.get("request.delayed_by.sequences", [1, 1, 1]) == sequences
    assert deed in request["request.explanation"]


@pytest.mark.parametrize("name", ["album-1", "album-2", "album-3", "album-4", "album-again"])
def test_an_encoders_time_is_its_own_requests_prefill(run, name):
    request = run.requests[name]
    own = added(run, request, is_own=True)
    assert (own < PACE["image_ms"] / 1000) == (name == "album-again")  # whose image is cached
    assert request["request.time.prefill"] == pytest.approx(own + PACE["step_ms"] / 1000, rel=0.1, abs=0.02)


def test_the_samples_that_ask_for_logprobs_are_not_victims(run):
    for sample in range(8):
        request = run.requests[f"{sample}_scorer"]
        assert request.get("request.time.interference", 0) < request.seconds / 10
