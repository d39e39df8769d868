"""What must hold of any run of programs/vllm_ranks.py."""

import json

from support.launching import PROGRAMS, RIG, Launch

PROMPTS, OUTPUT = (20, 21, 22, 23), 40


def launch(folder, arguments, environment="vllm", variables=None):
    command = ["python", PROGRAMS / "vllm_ranks.py", json.dumps(arguments)]
    with Launch(folder, command, environment, {"PYTHONPATH": RIG, **(variables or {})}) as run:
        return run.finish()


def last_points(run, name, where=None):
    """From the last export of each host's reporter."""
    last = {export[0].resource["service.instance.id"]: export for export in run.telemetry.exports}
    return [point for export in last.values() for point in run.telemetry.points(name, where, export)]


def place(item):
    return item.get("engine.data_parallel_rank", 0), item["rank"]


def truth(run, engine, rank):
    return run.truth(f"{engine}-{rank}")


def check_tokens_count_once(run, engines):
    assert run.result["answers"] == [[3 + length + at for at in range(OUTPUT)] for length in PROMPTS]
    for kind, count in ("input", sum(PROMPTS)), ("output", OUTPUT * len(PROMPTS)):
        assert sum(point.value for point in last_points(run, "tokens", {"token.type": kind})) == count
    for engine in range(engines):
        batches, labels = truth(run, engine, 0)["batches"], {"engine.data_parallel_rank": engine or None}
        assert sum(point.count for point in last_points(run, "step.duration", labels)) == len(batches) >= OUTPUT
        computed = sum(sum(batch.values()) for batch in batches)
        assert sum(point.value for point in last_points(run, "step.tokens", labels)) == computed
    requests = {span["gen_ai.response.id"]: span for span in run.telemetry.spans("request")}
    assert len(run.telemetry.spans("request")) == len(PROMPTS)
    for number in range(len(PROMPTS)):
        assert requests[str(number)].get("engine.data_parallel_rank", 0) == number % engines
    assert not run.telemetry.spans("crash") + run.telemetry.spans("stall")


def check_ranks_report_in_one_startup(run, places):
    root = run.telemetry.span("startup")
    assert root.error is None
    for name in "worker.init", "device.init", "model.load", "kv_cache.init", "warmup":
        spans = run.telemetry.spans(name)
        assert sorted(map(place, spans)) == sorted(places), name
        assert all(span.parent_id == root.id and span.trace_id == root.trace_id for span in spans), name
        assert all(span["process.pid"] == truth(run, *place(span))["pid"] for span in spans)
    assert all(root in run.telemetry.ancestors(span) for span in run.telemetry.spans("scheduler.init"))
    for each in places:
        compiles = [span for span in run.telemetry.spans("compile", {"stage": "warmup"}) if place(span) == each]
        assert len(compiles) == len(truth(run, *each)["compiles"]) == 3
        assert all(root in run.telemetry.ancestors(span) for span in compiles)
    assert sorted(map(place, last_points(run, "step.rank_time"))) == sorted(places)


def check_the_slow_rank_shows(run, engine=0, rank=1, is_awaited=False):
    """The rig's slow rank sleeps 25 ms a step where the others sleep 5, and for 305 ms in the 30th."""
    seconds = {place(point): point.value for point in last_points(run, "step.rank_time")}
    assert seconds[engine, rank] >= 0.025 * OUTPUT
    step = run.telemetry.span("step", {"step.number": 30, "engine.data_parallel_rank": engine or None})
    assert step["step.slowest_rank"] == rank
    assert step["step.rank_seconds"][step["step.ranks"].index(rank)] >= 0.3
    # The rig has no collective, so requests wait for the slow rank only where the executor does.
    assert (step.seconds >= 0.3) == is_awaited


def check_vllm_is_not_upset(run, places):
    for each in places:
        assert truth(run, *each)["unknown_variables"] == []
        assert truth(run, *each)["compile_factors"] == run.result["compile_factors"]
    assert "OTEL" not in json.dumps(run.result["compile_factors"])
