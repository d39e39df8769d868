"""The entry point that turns instrumentation on and off."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

from otel_llm_inference import launch, log, settings
from otel_llm_inference.engines import install, uninstall
from otel_llm_inference.launch import ray_variables
from otel_llm_inference.launch.reporter import InThread, Providers, Reporter
from otel_llm_inference.log import logger
from otel_llm_inference.otel_setup import sdk_setup


def _start_thread(folder: Path, chosen: settings.Settings, providers: Providers) -> Reporter:
    from otel_llm_inference.reporter.thread import ReporterThread

    return ReporterThread(folder, chosen, *providers)


class LLMInferenceInstrumentor(BaseInstrumentor):
    """Instruments every supported engine, whether it is imported before or after.

    `instrument()` takes optional `tracer_provider` and `meter_provider` arguments. With either, spans and
    metrics are built on a thread and go to those providers; the global one stands in for one left out.
    With neither, a separate process exports them as the `OTEL_*` variables say. Call it before the
    engine is created. `uninstrument()` hands over whatever is still pending and removes the hooks.
    """

    def instrumentation_dependencies(self) -> Collection[str]:
        return ()

    def _instrument(self, **kwargs: Any) -> None:
        if sdk_setup.is_disabled():
            return
        try:
            chosen = settings.read()
            log.set_level(chosen.log_level)
            providers = kwargs.get("tracer_provider"), kwargs.get("meter_provider")
            launch.configure(chosen, InThread(_start_thread, providers))
            install()
        except Exception as error:  # raising would stop the launcher's later instrumentors
            logger.warning("Instrumentation could not be turned on: %r", error)

    def _uninstrument(self, **kwargs: Any) -> None:
        try:
            uninstall()
            launch.leave()
        except Exception as error:
            logger.warning("Instrumentation could not be turned off: %r", error)


def follow_parent() -> None:
    """vLLM calls this in each of its processes: a Ray actor, or a spawned child, joins an instrumented parent."""
    try:
        ray_variables.unpack()
        instrumentor = LLMInferenceInstrumentor()  # type: ignore[no-untyped-call]
        if launch.was_inherited() and not instrumentor.is_instrumented_by_opentelemetry:
            instrumentor.instrument()
        if launch.was_inherited() and launch.is_on():
            from otel_llm_inference.engines.vllm import under_way

            under_way.catch_up()
    except Exception as error:  # vLLM would not start
        logger.warning("Instrumentation could not be turned on: %r", error)
