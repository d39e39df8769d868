"""Steps take what the worker's stand-in device took, however the engine overlaps them."""

import json
import statistics

import pytest

from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine
SLOW_ON_DEVICE, SLOW_ON_HOST = 40, 120
PACE = {"step_ms": 30, "token_us": 100, "buckets": [2, 4, 8], "events": True}
PACE["faults"] = [["device", SLOW_ON_DEVICE, SLOW_ON_DEVICE, 700], ["host", SLOW_ON_HOST, SLOW_ON_HOST, 200]]
CASES = {
    "both asynchronous": (True, {"async_scheduling": True, "enable_lora": True}),
    "asynchronous device": (True, {"async_scheduling": False}),
    "blocking worker": (False, {"async_scheduling": True}),
    "separate worker": (True, {"async_scheduling": True, "distributed_executor_backend": "mp"}),
}


@pytest.fixture(scope="module", params=CASES)
def run(request, tmp_path_factory):
    folder, (is_async, arguments) = tmp_path_factory.mktemp("paced"), CASES[request.param]
    syncs = "change" if "enable_lora" in arguments else None
    options = {"additional_config": PACE | {"is_async": is_async, "syncs": syncs, "truth": str(folder)}}
    variables = {"OTEL_LLM_INFERENCE_STEP_SPANS": "all", "OTEL_LLM_INFERENCE_DEVICE_TIMING": "true"}
    run = Launch(folder, ["python", PROGRAMS / "vllm_paced.py", json.dumps(arguments | options)], "vllm", variables)
    run.is_async, run.arguments = is_async, arguments
    run.finish()
    run.device = run.truth()["device_seconds"]
    run.steps = {span["step.number"]: span for span in run.telemetry.spans("step")}
    return run


def activities(run):
    return {point["engine.activity"]: point.value for point in run.telemetry.points("engine.time")}


def test_each_step_has_its_own_device_time(run):
    assert sorted(run.steps) == list(range(1, len(run.device) + 1))
    errors = [run.steps[number].seconds / seconds - 1 for number, seconds in enumerate(run.device, 1)]
    prefills = [error for error, seconds in zip(errors, run.device, strict=True) if seconds > 0.06]
    assert len(prefills) > 5
    for some in errors, prefills:  # a busy machine adds to many steps
        assert abs(statistics.quantiles(some)[0]) < 0.05
    assert run.telemetry.total("step.duration") == pytest.approx(sum(each.seconds for each in run.steps.values()))


def test_a_fault_is_in_the_step_that_suffered_it(run):
    assert run.steps[SLOW_ON_DEVICE].seconds > 0.65
    # A worker in its own process spends the start of the 200 ms while the device still runs the step before.
    overlapped = PACE["step_ms"] / 1000 if "distributed_executor_backend" in run.arguments else 0.01
    assert run.steps[SLOW_ON_HOST].seconds > 0.2 - overlapped
    for compile in run.telemetry.spans("compile", {"stage": "serving"}):
        assert run.steps[compile["step.number"]].seconds > 0.85 * compile.seconds


def test_the_loops_activities_add_up_to_its_life(run):
    spent = activities(run)
    busy = sum(span.seconds for span in run.steps.values())
    assert sum(spent.values()) >= run.result
    assert spent["idle"] >= 1.9
    assert busy * 0.98 <= sum(spent.values()) - spent["idle"] <= run.result - 1.9
    assert min(spent["scheduling"], spent["outputs"]) > 0
    assert spent["launching"] > 0.15
    waited = spent["device_wait" if run.is_async else "launching"]
    assert waited > 0.7 * sum(run.device)
    in_calls = run.telemetry.total("step.rank_time")
    if "enable_lora" in run.arguments:  # its calls wait for the device, which is not launching
        assert in_calls - spent["launching"] > sum(run.device) / 5
    else:
        assert (in_calls < sum(run.device) / 2) == run.is_async


def test_the_sampled_device_times_are_the_devices(run):
    [point] = run.telemetry.points("step.device_time", {"rank": 0})
    assert 20 < point.count < len(run.device) / 2
    assert min(run.device) <= point.value / point.count < 4 * statistics.median(run.device)


def test_a_request_names_its_adapter(run):
    adapters = [span.get("request.lora_adapter") for span in run.telemetry.spans("request")]
    assert adapters == [None] * 16 + ["french" if "enable_lora" in run.arguments else None] * 16
