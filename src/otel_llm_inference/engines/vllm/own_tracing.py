"""Keeps `--otlp-traces-endpoint` working, though the launcher's tracer provider is the global one and not vLLM's."""

import logging

from otel_llm_inference.capture import startup
from otel_llm_inference.otel_setup import destinations, engine_errors
from otel_llm_inference.patching.hook import Around, Call, Hook


def _is_no_refusal(record: logging.LogRecord) -> bool:
    return "Overriding of current TracerProvider" not in record.getMessage()


def _start_tracing(call: Call) -> Around:
    destinations.remember_ours()
    # A program's own global provider keeps vLLM's out with or without us, so that is left as it is.
    if (relay := destinations.relay) is None:
        return
    api_logger = logging.getLogger("opentelemetry.trace")
    api_logger.addFilter(_is_no_refusal)
    yield
    api_logger.removeFilter(_is_no_refusal)
    if call.error is None:
        relay(call["otlp_traces_endpoint"], call.result)


engine_errors.message_of = startup.message_of

HOOKS = [
    Hook("vllm.tracing", "vllm.tracing.otel:init_otel_tracer", _start_tracing, ("otlp_traces_endpoint",), optional=True)
]
