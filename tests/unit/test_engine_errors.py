"""What vLLM's own spans say of an error, in the SDK that the distro sets up."""

from contextlib import suppress

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from otel_llm_inference.capture import startup
from otel_llm_inference.otel_setup import engine_errors

PROMPT = "my card is 4111"


@pytest.fixture
def failed_span(monkeypatch):
    provider = TracerProvider(shutdown_on_exit=False)
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    monkeypatch.setattr(engine_errors, "message_of", startup.message_of)
    monkeypatch.setattr(startup, "stage", "serving")
    engine_errors.install()

    def make(scope, opener=__name__):
        names = {"__name__": opener, "tracer": provider.get_tracer(scope), "known": {"code.namespace": scope}}
        opened = eval("tracer.start_span('Compile graph', attributes=known)", names)
        with suppress(ValueError), trace.use_span(opened, end_on_exit=True):
            raise ValueError(f"too long: {PROMPT}") from KeyError(PROMPT)
        return opened

    return make


@pytest.mark.parametrize("scope", ["vllm.compilation.backends", "some_plugin.worker"])
def test_an_error_while_serving_keeps_only_its_written_words(failed_span, scope):
    span = failed_span(scope, "vllm.tracing.otel")
    assert span.status.description.startswith("ValueError: too long: ... (raised at")
    assert ", in make\n" in span.events[0].attributes["exception.stacktrace"]
    assert PROMPT not in span.to_json()


def test_only_the_type_is_kept_if_the_instrumentor_is_off(failed_span, monkeypatch):
    monkeypatch.setattr(engine_errors, "message_of", None)
    span = failed_span("vllm.v1.engine.core")
    assert (span.status.description, PROMPT in span.to_json()) == ("ValueError", False)


def test_the_programs_own_spans_are_unchanged(failed_span):
    span = failed_span("vllm_gateway")
    assert span.status.description == f"ValueError: too long: {PROMPT}"
    assert f"KeyError: '{PROMPT}'" in span.events[0].attributes["exception.stacktrace"]
