"""When a newer SDK moves something of its own that we use, we say what is lost, once."""

from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.sdk import _configuration
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Tracer, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from otel_llm_inference.otel_setup import destinations, program_sdk
from otel_llm_inference.reporter.otel.sdk_spans import ProviderSink
from otel_llm_inference.reporter.otel.span import Span

with_and_without = pytest.mark.parametrize("has_moved", [False, True])


def test_the_configurator(monkeypatch, caplog):
    monkeypatch.delattr(_configuration, "_OTelSDKConfigurator")
    monkeypatch.setattr(program_sdk, "_bound_shutdown", lambda: None)
    monkeypatch.setattr(program_sdk.trace, "get_tracer_provider", object)
    program_sdk.set_up()
    [warning] = caplog.messages
    assert "changed `_OTelSDKConfigurator`, so the program's own telemetry is not sent" in warning


@with_and_without
def test_a_spans_resource(monkeypatch, caplog, has_moved):
    if has_moved:
        monkeypatch.setattr(ReadableSpan, "resource", Resource({}))
    monkeypatch.setattr(destinations, "are_one_collector", lambda *_: False)
    relay = program_sdk._Relay()
    relay.connect("", TracerProvider(resource=Resource({"a": 1}), shutdown_on_exit=False).get_tracer("engine"))
    for _ in range(2):
        relay.on_end(ReadableSpan("s", resource=Resource({})))
    assert ["changed a span's `_resource`" in each for each in caplog.messages] == [True] * has_moved


@with_and_without
def test_a_tracers_id_generator(monkeypatch, caplog, has_moved):
    if has_moved:
        fixed = property(lambda _: RandomIdGenerator(), lambda *_: None)
        monkeypatch.setattr(Tracer, "id_generator", fixed, raising=False)
    ProviderSink(TracerProvider(shutdown_on_exit=False))([Span("s", 1, 2, None, 0, 1, {})] * 2, 0)
    assert ["changed a tracer's `id_generator`" in each for each in caplog.messages] == [True] * has_moved


def test_a_global_provider_that_is_set_later_keeps_our_ids(monkeypatch, caplog):
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    sink, provider = ProviderSink(trace.get_tracer_provider()), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    sink([Span("s", 1, 2, None, 0, 1, {})], 0)
    assert ([span.context.span_id for span in exporter.get_finished_spans()], caplog.messages) == ([2], [])


def test_another_vendors_tracer_is_not_blamed_on_the_sdk(caplog):
    wrapper = SimpleNamespace(start_span=TracerProvider(shutdown_on_exit=False).get_tracer("theirs").start_span)
    ProviderSink(SimpleNamespace(get_tracer=lambda *_, **__: wrapper))([Span("s", 1, 2, None, 0, 1, {})] * 2, 0)
    [warning] = caplog.messages
    assert "The tracer is not the SDK's" in warning
