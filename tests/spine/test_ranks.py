"""Ranks, from facts. tests/extended has them on vLLM's own processes and on Ray."""

import os

from harness.translating import ENGINE, Translation
from otel_llm_inference import facts
from otel_llm_inference.launch import carried
from otel_llm_inference.schema import span

MS = 10**6


def start(translation, *ranks, engine=ENGINE):
    for rank in ranks:
        translation.feed(facts.TaskBegan(1, 10 + rank, 2, span.MODEL_LOAD, translation.now, engine, rank), pid=rank)
        translation.feed(facts.TaskEnded(10 + rank, translation.now, {}, None), pid=rank)


def execute(translation, number, rank, milliseconds):
    began = translation.now
    translation.feed(
        facts.StepExecuted(ENGINE, number, rank, began, began + milliseconds * MS, None, tokens=4), pid=rank
    )


def test_a_step_waits_briefly_for_a_rank_that_the_scheduler_did_not_wait_for():
    translation = Translation(step_spans="all")
    start(translation, 0, 1)
    for number in 1, 2:
        translation.feed(facts.StepScheduled(ENGINE, number, 1, (), (), 0, 1))
        execute(translation, number, 0, 5)
        translation.feed(facts.StepCompleted(ENGINE, number, (), (), 1))
    execute(translation, 1, 1, 40)
    translation.wait(2)
    telemetry = translation.read()
    first, second = telemetry.spans("step")
    assert (first["step.ranks"], first["step.rank_seconds"], first["step.slowest_rank"]) == ([0, 1], [0.005, 0.04], 1)
    assert (first.seconds, second.seconds, second.get("step.slowest_rank")) == (0.04, 0.005, None)
    assert {point["rank"]: point.value for point in telemetry.points("step.rank_time")} == {0: 0.01, 1: 0.04}


def test_another_host_counts_no_steps_and_sends_its_slow_parts_under_them():
    schedulers, other = Translation(step_spans="all"), Translation()
    for number in range(1, 31):
        schedulers.step(4)
        execute(other, number, 3, 200 if number == 20 else 10)
    other.wait(100)
    other.translator.process_ended(3, other.now)
    telemetry, step = other.read(), schedulers.read().span("step", {"step.number": 20})
    [part] = telemetry.all_spans
    assert (part.trace_id, part.parent_id, part["rank"], part.seconds) == (step.trace_id, step.id, 3, 0.2)
    assert not telemetry.points("step.duration") + telemetry.points("tokens")


def test_only_what_is_silent_on_this_host_is_warned_of(caplog):
    translation = Translation()
    translation.feed(facts.StartupBegan(1, 2, translation.now), facts.EngineSeen("e.1", ENGINE, "toy", "1", "model", 1))
    start(translation, 0, engine="e.1")
    translation.feed(
        facts.QueuesChanged("e.1", 0, 0),
        facts.EngineDescribed("e.1", "ranks", {"here": [0, 1], "elsewhere": [2]}),
        facts.EngineDescribed(ENGINE, "engines", {"here": [0, 1], "elsewhere": [2]}),
        facts.StartupEnded(1, ENGINE, None),
    )
    root = translation.read().span("startup")
    assert root["ranks.silent"] == ["rank 1 of data-parallel rank 1", "data-parallel rank 0"]
    assert root["ranks.remote"] == ["rank 2 of data-parallel rank 1", "data-parallel rank 2"]
    assert [message.partition(",")[0] for message in caplog.messages] == [
        f"No telemetry from {name}" for name in root["ranks.silent"]
    ]


def test_a_front_end_that_stops_excuses_the_killing_of_all_its_engines():
    translation = Translation()
    translation.feed(facts.EngineSeen("e.1", ENGINE, "toy", "1", "model", 1))
    translation.feed(facts.RequestReceived(ENGINE, "a", "a", translation.now, None), pid=1)
    translation.feed(facts.QueuesChanged(ENGINE, 1, 0), pid=2)
    translation.feed(facts.QueuesChanged("e.1", 1, 0), pid=3)
    translation.feed(facts.EngineStopping(ENGINE, None), pid=1)
    for pid in 2, 3:
        translation.translator.process_ended(pid, translation.now)
    assert translation.read().total("crashes") == 0


def test_variables_reach_an_actor_without_secrets_and_leave_no_trace(monkeypatch):
    plain = {"OTEL_SERVICE_NAME": "a&b=${HOME}", "_OTEL_LLM_INFERENCE_LAUNCH": "/a", "OTEL_TRACES_SAMPLER": "always_on"}
    secret = {"OTEL_EXPORTER_OTLP_HEADERS": "key=hidden", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://me:hidden@collector"}
    secret["OTEL_VENDOR_API_KEY"] = "hidden"
    monkeypatch.setattr(carried, "withheld", [])
    monkeypatch.setattr(os, "environ", {"OTHER": "hidden", **plain, **secret})
    with carried.packed():
        value = os.environ[carried.VARIABLE]
    assert carried.VARIABLE not in os.environ
    assert "hidden" not in value
    monkeypatch.setattr(os, "environ", {carried.VARIABLE: value, "OTEL_TRACES_SAMPLER": "always_off"})
    carried.unpack()
    assert os.environ == plain | {"OTEL_TRACES_SAMPLER": "always_off"}
    assert carried.withheld == list(secret)
