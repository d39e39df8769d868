"""Launches that wait for the device, as with LoRA, on a simulated GPU whose true times are known."""

import statistics

import pytest

from support.rig.gpu_curve import CURVES
from support.simulated_gpu import SimulatedGpu, chat


class OnlyPrefillsWait(SimulatedGpu):
    """As on some of FlashInfer's paths."""

    def _launch(self, batch, prefills):
        self.sync = "always" if prefills else None
        super()._launch(batch, prefills)


def waiting_share(run):
    spent = run.engine.totals.activity_nanoseconds
    return spent["device_wait"] / (spent["device_wait"] + spent["launching"])


def errors(run, has_prefill):
    steps = (step for step in run.seen.steps.values() if bool(step.workload.prefill_tokens) == has_prefill)
    return [abs((step.times[1] - step.times[0]) / run.true_times[step.number] - 1) for step in steps]


@pytest.mark.parametrize(("curve", "rate"), [("8b", 4), ("8b", 10), ("moe", 2)])
@pytest.mark.parametrize("sync", ["change", "always", "prefill"])
def test_a_healthy_engine_is_healthy(curve, rate, sync):
    gpu = OnlyPrefillsWait(CURVES[curve]) if sync == "prefill" else SimulatedGpu(CURVES[curve], sync=sync)
    run = gpu.run(chat(rate, 20))
    assert run.seen.lost_share < 0.001
    assert run.seen.part("interference") == pytest.approx(run.true_interference.total(), rel=0.1)
    assert max(statistics.quantiles(errors(run, each), n=10)[-1] for each in (True, False)) < 0.05
    assert waiting_share(run) > 0.85


def in_the_middle(value, otherwise):
    return lambda seconds: value if 10 < seconds < 11 else otherwise


@pytest.mark.parametrize("sync", [None, "change"])
def test_a_slow_launch_is_still_the_hosts(sync):
    run = SimulatedGpu(sync=sync, slow_launch_ms=in_the_middle(40, 0)).run(chat(2, 15))
    assert [cause.name for _, cause in run.seen.slowdowns] == ["host"]


@pytest.mark.parametrize(("sync", "cause"), [("change", "device"), ("always", "unknown")])
def test_a_slow_device_is_never_the_hosts(sync, cause):
    """Where every launch waits, it takes stacks or CPU times to tell the two apart, and there are none here."""
    run = SimulatedGpu(sync=sync, slower=in_the_middle(4, 1)).run(chat(2, 15))
    assert [found.name for _, found in run.seen.slowdowns] == [cause]


def test_launches_that_always_outlast_the_device_are_not_taken_for_waits():
    run = SimulatedGpu(CURVES["1b"], slow_launch_ms=lambda _: 12).run(chat(2, 20))
    assert waiting_share(run) < 0.1


def test_nor_are_those_of_a_worker_that_computes_inside_its_call():
    class Blocking(SimulatedGpu):
        def _record(self, *recorded):
            for event in recorded:
                if hasattr(event, "buckets"):
                    event.end = self.now = self._free
                super()._record(event)

    run = Blocking().run(chat(2, 20))
    assert (waiting_share(run) < 0.05, run.seen.slowdowns) == (True, [])
    assert statistics.quantiles(errors(run, has_prefill=True), n=10)[-1] < 0.1
