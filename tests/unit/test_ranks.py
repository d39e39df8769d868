"""Ranks, from events. tests/extended has them on vLLM's own processes and on Ray."""

import os

from otel_llm_inference.journal import events
from otel_llm_inference.launch import ray_variables
from otel_llm_inference.schema import span
from support.folding import ENGINE, Fold

MS = 10**6


def start(fold, *ranks, engine=ENGINE):
    for rank in ranks:
        fold.feed(events.TaskBegan(1, 10 + rank, 2, span.MODEL_LOAD, fold.now, engine, rank), pid=rank)
        fold.feed(events.TaskEnded(10 + rank, fold.now, {}, None), pid=rank)


def execute(fold, number, rank, milliseconds):
    began = fold.now
    fold.feed(events.StepExecuted(ENGINE, number, rank, began, began + milliseconds * MS, None, tokens=4), pid=rank)


def test_a_step_waits_briefly_for_a_rank_that_the_scheduler_did_not_wait_for():
    fold = Fold(step_spans="all")
    start(fold, 0, 1)
    for number in 1, 2:
        fold.feed(events.StepScheduled(ENGINE, number, 1, (), (), 0, 1))
        execute(fold, number, 0, 5)
        fold.now += 5 * MS
        fold.feed(events.StepCompleted(ENGINE, number, 1))
    execute(fold, 1, 1, 40)
    fold.wait(2)
    telemetry = fold.read()
    first, second = telemetry.spans("step")
    assert (first["step.ranks"], first["step.rank_seconds"], first["step.slowest_rank"]) == ([0, 1], [0.005, 0.04], 1)
    assert (first.seconds, second.seconds, second.get("step.slowest_rank")) == (0.005, 0.005, None)
    assert {point["rank"]: point.value for point in telemetry.points("step.rank_time")} == {0: 0.01, 1: 0.04}


def test_another_host_counts_no_steps_and_sends_its_slow_parts_under_them():
    schedulers, other = Fold(step_spans="all"), Fold()
    for number in range(1, 31):
        schedulers.step(4)
        execute(other, number, 3, 200 if number == 20 else 10)
    other.wait(100)
    other.exporter.process_ended(3, other.now)
    telemetry, step = other.read(), schedulers.read().span("step", {"step.number": 20})
    [part] = telemetry.all_spans
    assert (part.trace_id, part.parent_id, part["rank"], part.seconds) == (step.trace_id, step.id, 3, 0.2)
    assert not telemetry.points("step.duration") + telemetry.points("tokens")


def test_only_what_is_silent_on_this_host_is_warned_of(caplog):
    fold = Fold()
    fold.feed(events.StartupBegan(1, 2, fold.now), events.EngineSeen("e.1", ENGINE, "toy", "1", "model", 1))
    start(fold, 0, engine="e.1")
    fold.feed(
        events.QueuesChanged("e.1", 0, 0),
        events.EngineDescribed("e.1", "ranks", {"here": [0, 1], "elsewhere": [2]}),
        events.EngineDescribed(ENGINE, "engines", {"here": [0, 1], "elsewhere": [2]}),
        events.StartupEnded(1, ENGINE, None),
    )
    root = fold.read().span("startup")
    assert root["ranks.silent"] == ["rank 1 of data-parallel rank 1", "data-parallel rank 0"]
    assert root["ranks.remote"] == ["rank 2 of data-parallel rank 1", "data-parallel rank 2"]
    assert [message.partition(",")[0] for message in caplog.messages] == [
        f"No telemetry from {name}" for name in root["ranks.silent"]
    ]


def test_a_front_end_that_stops_excuses_the_killing_of_all_its_engines():
    fold = Fold()
    fold.feed(events.EngineSeen("e.1", ENGINE, "toy", "1", "model", 1))
    fold.feed(events.RequestReceived(ENGINE, "a", "a", fold.now, None), pid=1)
    fold.feed(events.QueuesChanged(ENGINE, 1, 0), pid=2)
    fold.feed(events.QueuesChanged("e.1", 1, 0), pid=3)
    fold.feed(events.EngineStopping(ENGINE, None), pid=1)
    for pid in 2, 3:
        fold.exporter.process_ended(pid, fold.now)
    assert fold.read().total("crashes") == 0


def test_variables_reach_an_actor_without_secrets_and_leave_no_trace(monkeypatch):
    plain = {"OTEL_SERVICE_NAME": "a&b=${HOME}", "_OTEL_LLM_INFERENCE_LAUNCH": "/a", "OTEL_TRACES_SAMPLER": "always_on"}
    secret = {"OTEL_EXPORTER_OTLP_HEADERS": "key=hidden", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://me:hidden@collector"}
    secret["OTEL_VENDOR_API_KEY"] = "hidden"
    monkeypatch.setattr(ray_variables, "withheld", [])
    monkeypatch.setattr(os, "environ", {"OTHER": "hidden", **plain, **secret})
    with ray_variables.packed():
        value = os.environ[ray_variables.VARIABLE]
    assert ray_variables.VARIABLE not in os.environ
    assert "hidden" not in value
    monkeypatch.setattr(os, "environ", {ray_variables.VARIABLE: value, "OTEL_TRACES_SAMPLER": "always_off"})
    ray_variables.unpack()
    assert os.environ == plain | {"OTEL_TRACES_SAMPLER": "always_off"}
    assert ray_variables.withheld == list(secret)
