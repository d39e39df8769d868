"""OpenTelemetry for the inside of LLM inference engines.

The names below are the whole Python interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from otel_llm_inference.version import __version__

if TYPE_CHECKING:
    from otel_llm_inference.api import Engine, warmup, warmup_phase
    from otel_llm_inference.instrumentor import LLMInferenceInstrumentor
    from otel_llm_inference.reporter.otel.producer import LLMInferenceMetricProducer

__all__ = ["Engine", "LLMInferenceInstrumentor", "LLMInferenceMetricProducer", "__version__", "warmup", "warmup_phase"]

# Loaded on first use, because every child interpreter of a launch imports this package.
_HOMES = {
    "Engine": "api",
    "warmup": "api",
    "warmup_phase": "api",
    "LLMInferenceInstrumentor": "instrumentor",
    "LLMInferenceMetricProducer": "reporter.otel.producer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
