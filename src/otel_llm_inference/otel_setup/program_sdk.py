"""An ordinary SDK for the program's own telemetry, which takes only so long to shut down."""

import atexit
import copy
import os
import sys
from typing import Any

from opentelemetry import logs, metrics, trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, Tracer, TracerProvider

from otel_llm_inference.log import logger
from otel_llm_inference.otel_setup import destinations, sdk_setup
from otel_llm_inference.redaction import redacted


def set_up(**kwargs: Any) -> None:
    try:
        with destinations.ours_in_force():
            _configurator().configure(**kwargs)
    except sdk_setup.SdkChanged as change:
        change.warn()
    except Exception as error:  # raising would stop every instrumentor
        logger.warning("The OpenTelemetry SDK could not be set up: %s", redacted(str(error)))
    if isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        provider.add_span_processor(relay := _Relay())
        destinations.relay = relay.connect
    _bound_shutdown()


def _configurator() -> Any:
    """The SDK has no public way to set itself up from the variables."""
    try:
        from opentelemetry.sdk._configuration import _OTelSDKConfigurator
    except ImportError:
        raise sdk_setup.SdkChanged("`_OTelSDKConfigurator`", "the program's own telemetry is not sent") from None
    return _OTelSDKConfigurator()  # type: ignore[no-untyped-call]


class _Relay(SpanProcessor):
    """Passes spans on to an engine's provider, which would have been the global one but for ours."""

    def __init__(self) -> None:
        self._has_been_asked = self._has_warned = False
        self._tracer: Tracer | None = None

    def connect(self, endpoint: str, tracer: Tracer) -> None:
        if self._has_been_asked:  # only the first provider becomes the global one
            return
        self._has_been_asked = True
        we_send_otlp = "otlp" in sdk_setup.setting("OTEL_TRACES_EXPORTER")
        if not (we_send_otlp and destinations.are_one_collector(endpoint, destinations.our_endpoint())):
            self._tracer = tracer

    def on_end(self, span: ReadableSpan) -> None:
        if self._tracer is not None:
            theirs = copy.copy(span)
            theirs._resource = self._tracer.resource  # a new ReadableSpan would lose the counts of what limits cut
            if theirs.resource is not self._tracer.resource and not self._has_warned:
                self._has_warned = True
                sdk_setup.SdkChanged("a span's `_resource`", "the engine's own spans bear our service's name").warn()
            self._tracer.span_processor.on_end(theirs)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._tracer is None or self._tracer.span_processor.force_flush(timeout_millis)


def _bound_shutdown() -> None:
    providers = trace.get_tracer_provider(), metrics.get_meter_provider(), logs.get_logger_provider()
    shutdowns = [provider.shutdown for provider in providers if hasattr(provider, "shutdown")]
    for shutdown in shutdowns:
        atexit.unregister(shutdown)
    atexit.register(sdk_setup.run_at_exit, *shutdowns)

    def flush_when_child_returns() -> None:
        # A forked multiprocessing child leaves through os._exit, after its own finalisers but no atexit.
        util = sys.modules.get("multiprocessing.util")
        flush = getattr(providers[0], "force_flush", None)
        if util is not None and flush is not None:
            util.register_after_fork(
                providers[0], lambda _: util.Finalize(None, sdk_setup.run_briefly, (flush,), exitpriority=-100)
            )

    os.register_at_fork(after_in_child=flush_when_child_returns)
