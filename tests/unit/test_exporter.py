import pytest

from otel_llm_inference.journal import events
from support.folding import ENGINE, Fold


def run_steps(mode, durations):
    run = Fold(step_spans=mode)
    run.arrive("a")
    for at, seconds in enumerate(durations):
        run.step(1, seconds, joined=[] if at else ["a"])
    return run.read()


@pytest.mark.parametrize(("mode", "fewest", "most"), [("all", 1000, 1000), ("none", 0, 0), ("sampled", 20, 22)])
def test_step_sampling_leaves_the_metrics_whole(mode, fewest, most):
    telemetry = run_steps(mode, [0.01] * 1000)
    assert fewest <= len(telemetry.spans("step")) <= most
    assert telemetry.samples("step.duration") == 1000
    assert telemetry.total("step.duration") == pytest.approx(10)


def test_an_outlier_is_kept():
    telemetry = run_steps("sampled", [0.01] * 30 + [0.2] + [0.01] * 30)
    assert telemetry.span("step", {"step.kept": "outlier"})["step.number"] == 31


def test_telling_steps_are_capped_and_the_rest_counted():
    telemetry = run_steps("sampled", [0.0001] * 10 + ([0.0001] * 9 + [0.008]) * 100)
    kept = len(telemetry.spans("step", {"step.kept": "outlier"}))
    assert kept < 50
    assert kept + telemetry.total("dropped", {"dropped.reason": "rate_cap"}) == 100


def test_counters_that_alerts_need_start_at_zero():
    run = Fold()
    run.feed(events.QueuesChanged(ENGINE, 0, 0))
    assert run.read().total("compiles", {"stage": "serving"}) == run.read().total("preemptions") == 0
    assert {point["stage"] for point in run.read().points("compiles")} == {"serving"}


def test_block_seconds_stay_exact_when_the_timeline_is_thinned():
    run = Fold()
    run.feed(events.PoolChanged(ENGINE, "device", 0, 0, 999, 0))
    run.arrive("a")
    for blocks in range(1, 501):
        run.feed(events.BlocksChanged(ENGINE, counts={"a": (blocks, 0, 0)}))
        run.wait(2)
    run.feed(events.RequestFinished(ENGINE, "a", "length", 1, 1))
    request = run.read().span("request")
    assert request["request.block_seconds"] == pytest.approx(2 * sum(range(501)))
    assert len(request["request.timeline.seconds"]) < 48
    assert max(request["request.timeline.device_blocks"]) == 500


def test_blocks_that_outlive_their_request_show_with_owner_and_age():
    run = Fold()
    run.feed(events.PoolChanged(ENGINE, "device", 3, 0, 6, 0))
    run.arrive("a")
    run.feed(events.BlocksChanged(ENGINE, counts={"a": (3, 0, 0)}), events.RequestFinished(ENGINE, "a", "stop", 1, 1))
    run.wait(60)
    telemetry = run.read()
    assert (telemetry.total("kv_cache.retained"), telemetry.total("kv_cache.retained.age")) == (3, 60)
    assert telemetry.span("kv_cache.retained")["request.id"] == "a"


def test_top_requests_zero_keeps_ids_out_of_metrics():
    run = Fold(top_requests=0)
    run.feed(events.PoolChanged(ENGINE, "device", 5, 0, 4, 0))
    run.arrive("a", "b")
    run.feed(events.BlocksChanged(ENGINE, counts={"a": (3, 0, 0), "b": (2, 0, 0)}))
    assert [(p["request.id"], p.value) for p in run.read().points("kv_cache.request.usage")] == [("other", 5)]


def test_a_late_request_is_reported_like_the_first():
    run = Fold(step_spans="none")
    run.feed(events.PoolChanged(ENGINE, "device", 1, 0, 8, 0))
    for id in map(str, range(2100)):  # past the SDK's limit of 2,000 series
        run.feed(events.BlocksChanged(ENGINE, counts={str(int(id) - 1): (0, 0, 0), id: (1, 0, 0)}))
    assert {p["request.id"]: p.value for p in run.read().points("kv_cache.request.usage")} == {"2099": 1, "other": 0}
