"""Blame, tenants and the keeping of slow requests."""

from random import Random
from types import SimpleNamespace

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import sampling

from otel_llm_inference import launch, settings
from otel_llm_inference.capture import front_end
from otel_llm_inference.journal import events
from otel_llm_inference.reporter.signals import tenants
from otel_llm_inference.state.attribution import timeline
from support.folding import ENGINE
from support.paced import Paced


def test_a_request_that_outlasts_the_timelines_detail_keeps_its_totals(monkeypatch):
    monkeypatch.setattr(timeline, "RECENT_MOMENTS", 32)
    engine = Paced()
    engine.join("long")
    engine.run(prefills={"long": 10})
    for at in range(100):
        engine.run(9)
        engine.join(name := f"short-{at}", 400)
        engine.run(seconds=0.12 + 0.1 * (at == 3), prefills={name: 400})
        engine.leave(name)
    span = engine.result().span("request", {"request.id": "long"})
    assert span["request.time.interference"] == pytest.approx(100 * 0.1 + 0.1, rel=0.01)
    assert span["request.delayed_by.ids"][0] == "short-3"
    assert "held up by other requests' prefills. short-3 was in prefill" in span["request.explanation"]


def test_a_prompt_that_is_aborted_in_its_step_is_still_to_blame():
    engine = Paced()
    engine.join("victim")
    engine.run(prefills={"victim": 10})
    engine.run(10)
    engine.join("quitter", 4000)
    engine.run(seconds=1.02, prefills={"quitter": 4000}, meanwhile=lambda: engine.leave("quitter", reason="abort"))
    spans = {each["request.id"]: each for each in engine.result().spans("request")}
    assert (spans["victim"]["request.delayed_by.ids"], spans["victim"]["request.delayed_by.seconds"]) == (
        ["quitter"],
        [pytest.approx(1)],
    )
    assert (spans["quitter"]["request.time.prefill"], spans["quitter"].get("request.time.decode")) == (1.02, None)


def test_a_shared_prefix_is_blamed_once_among_its_holders():
    engine = Paced()
    names = ["hog", "s1", "s2", "s3", "s4", "evicted"]
    for name in names:
        engine.join(name)
    tables = {name: [[*range(110), 200 + at]] for at, name in enumerate(names[1:5])} | {"hog": [[*range(300, 395)]]}
    engine.feed(events.BlocksChanged(ENGINE, tables=tables))
    engine.run(prefills=dict.fromkeys(names, 10))
    engine.feed(events.RequestPreempted(ENGINE, "evicted", 2, "recompute", 10, None, None, None))
    engine.batch.remove("evicted")
    engine.run(100)
    engine.batch.append("evicted")
    span = engine.result().span("request", {"request.id": "evicted"})
    assert (span["request.delayed_by.ids"][0], span["request.delayed_by.seconds"][0]) == (
        "hog",
        pytest.approx(2 * 95 / 209, abs=1e-3),
    )


def test_a_tenants_series_have_what_it_used_lost_and_caused():
    engine = Paced()
    for name in "a", "b":
        engine.join(name, tenant="mice")
    engine.run(prefills={"a": 10, "b": 10})
    engine.run(20)
    engine.join("c", 5000, tenant="whales")
    engine.run(seconds=1.02, prefills={"c": 5000})
    seen = engine.result()

    def total(name, who):
        return seen.total(f"tenant.{name}", {"tenant": who})

    assert (total("time_caused", "whales"), total("time_lost", "whales")) == (pytest.approx(2), 0)
    assert total("time_lost", "mice") == pytest.approx(2, abs=0.03)
    assert total("step_time", "mice") + total("step_time", "whales") == pytest.approx(21 * 0.02 + 1.02)
    assert (total("tokens", "mice"), total("tokens", "whales")) == (2 * 15, 5005)
    assert seen.total("request.time") == pytest.approx(sum(each.seconds for each in seen.spans("request")))


def test_a_large_tenant_is_found_among_very_many_and_memory_stays_flat():
    ranking, draw, changes = tenants._Ranking(), Random(0), 0
    for at in range(100_000):
        is_large = at > 50_000 and at % 100 == 0
        changes += bool(ranking.add("large" if is_large else str(at), draw.uniform(0.5, 1.5), at * 10**6))
    assert "large" in ranking.named
    assert (len(ranking.named), len(ranking._candidates) <= tenants.MAX_CANDIDATES, changes < 30) == (10, True, True)


@pytest.mark.parametrize(
    ("source", "headers", "expected"),
    [
        ("off", {"x-team": "red"}, None),
        ("Header:X-Team", {"x-team": "red"}, "red"),
        ("header:x-team", {"x-team": "röd".encode().decode("latin-1")}, "röd"),
        ("header:x-team", {}, None),
        ("baggage:org", {"baggage": "a=1,org=big%20co;p=1"}, "big co"),
        ("lora", {}, "french"),
        # sha256sum of `secret`
        ("api_key", {"authorization": "Bearer secret"}, "key-2bb80d537b1d"),
        ("api_key", {"x-api-key": "secret"}, "key-2bb80d537b1d"),
        ("header:Authorization", {"authorization": "Bearer secret"}, "key-2bb80d537b1d"),
    ],
)
def test_a_tenant_comes_from_the_chosen_source(source, headers, expected, monkeypatch):
    monkeypatch.setenv("OTEL_LLM_INFERENCE_TENANT", source)
    monkeypatch.setattr(launch, "settings", settings.read())
    assert front_end.tenant_of(None, "french", headers) == expected


@pytest.mark.parametrize("source", ["api_key", "header:x-team", "header:cookie", "baggage:org", "user"])
def test_an_unauthorised_request_has_no_tenant_whatever_the_source(source, monkeypatch):
    monkeypatch.setattr(launch, "settings", settings.Settings(tenant=source))
    headers = {"authorization": "Bearer a", "x-team": "red", "cookie": "a=b", "baggage": "org=red"}
    exchange = SimpleNamespace(headers=lambda: headers, user="me", has_reached_handler=True)
    assert [status for status in (400, 401, 403, 407, 429) if front_end.tenant_of_rejected(exchange, status)] == [
        400,
        429,
    ]


def test_a_callers_own_baggage_names_the_tenant(monkeypatch):
    monkeypatch.setattr(launch, "settings", settings.Settings(tenant="baggage:org"))
    token = context.attach(baggage.set_baggage("org", "red"))
    found = front_end.tenant_of(None)
    context.detach(token)
    assert found == "red"


@pytest.mark.parametrize("source", ["header", "header:", "user:x", "cookie:a"])
def test_a_bad_source_is_refused(source, monkeypatch):
    monkeypatch.setenv("OTEL_LLM_INFERENCE_TENANT", source)
    assert settings.read().tenant == "off"


@pytest.mark.parametrize(("seconds", "kept"), [(0, []), (0.5, ["failed", "slow"])])
def test_slow_and_failed_requests_can_be_kept_past_the_sampler(seconds, kept):
    engine = Paced(keep_slow_seconds=seconds)
    engine.exporter._spans._sampler = sampling.ALWAYS_OFF
    for name in "quick", "failed", "slow":
        engine.join(name)
    engine.run(5)
    engine.leave("quick")
    engine.leave("failed", reason="error")
    engine.run(30)
    assert sorted(span["request.id"] for span in engine.result().spans("request")) == kept


def test_the_worst_ttft_of_each_period_is_kept_though_its_request_was_short():
    engine = Paced(keep_slow_seconds=5)
    engine.exporter._spans._sampler = sampling.ALWAYS_OFF
    for period in (0.1, 0.2), (0.6, 0.9, 2.5, 0.7), (0.8, 0.6):
        for ttft in period:
            engine.join(name := f"{ttft}")
            engine.run(seconds=ttft, prefills={name: 10})
            engine.leave()
        engine.wait(11)
    engine.join("last")
    engine.run(seconds=0.7, prefills={"last": 10})
    engine.leave()
    engine.exporter.close(engine.now)
    assert sorted(span["request.id"] for span in engine.read().spans("request")) == ["0.8", "2.5", "last"]
