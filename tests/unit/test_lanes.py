"""Batches that run side by side in one engine, with a cache that has bytes and no blocks."""

from otel_llm_inference.journal import events
from support.folding import ENGINE, Fold


def test_lanes_add_up_to_one_engine():
    run = Fold()
    run.feed(events.EngineSeen("second", ENGINE, "toy", "1", "model"))
    for lane, request in (ENGINE, "a"), ("second", "b"):
        run.feed(events.RequestQueued(lane, request, "text_completion", None, 5), events.QueuesChanged(lane, 1, 0))
        run.feed(events.RequestAdmitted(lane, request, 1, 0), events.CacheBytesChanged(lane, 100, None))
    for number, (lane, joined) in enumerate([(ENGINE, ["a"]), ("second", ["b"]), (ENGINE, []), ("second", [])], 1):
        run.feed(events.StepScheduled(lane, number, 1, joined, (), 0, 1))
        run.wait(1)
        run.feed(events.StepCompleted(lane, number, 0))
    run.feed(events.RequestMeasured(ENGINE, "a", 7, 2, run.now - 10**9, 100, None))
    run.feed(events.RequestFinished(ENGINE, "a", "stop", 2, 8))
    seen = run.read()
    assert [point.value for point in seen.points("request.active", {"request.state": "running"})] == [2]
    assert [(point["tier"], point.value) for point in seen.points("kv_cache.memory.usage")] == [("device", 200)]
    assert not seen.points("kv_cache.usage")
    assert (seen.samples("inter_token_latency"), seen.total("inter_token_latency")) == (2, 4)
    assert seen.total("gen_ai.server.time_per_output_token") == 2
    assert [seen.total("tokens", {"token.type": kind}) for kind in ("input", "output")] == [7, 2]
    request = seen.span("request")
    assert (request["gen_ai.usage.input_tokens"], request["request.device_bytes.peak"]) == (7, 100)
    assert request.get("request.device_blocks.peak") is None
