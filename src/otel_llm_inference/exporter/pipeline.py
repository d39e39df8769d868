"""The reporter's own SDK, built from the standard `OTEL_*` variables."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import entry_points
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from otel_llm_inference import destinations, sdk_setup
from otel_llm_inference.exporter.instruments import mirror_on_instruments
from otel_llm_inference.exporter.metrics import Metrics
from otel_llm_inference.exporter.producer import StoreProducer
from otel_llm_inference.exporter.spans import Spans
from otel_llm_inference.log import logger
from otel_llm_inference.version import __version__

QUEUED_SPANS = 16384
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


class Pipeline:
    def __init__(self, launcher_pid: int) -> None:
        resource = _resource(launcher_pid)
        self.metrics = Metrics()
        tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
        with destinations.ours_in_force():
            for exporter in _exporters("traces"):
                tracers.add_span_processor(_CountingProcessor(exporter, self.metrics))
        self.spans = Spans(tracers)
        self._providers: list[TracerProvider | MeterProvider] = [tracers]
        for exporter in _exporters("metrics"):
            is_pulled = isinstance(exporter, MetricReader)  # such a reader takes no producer
            reader = exporter if is_pulled else self._periodic_reader(exporter)
            meters = MeterProvider([reader], resource, shutdown_on_exit=False)
            if is_pulled:
                mirror_on_instruments(self.metrics, meters)
            self._providers.append(meters)

    def _periodic_reader(self, exporter: Any) -> MetricReader:
        variable = "OTEL_METRIC_EXPORT_INTERVAL"
        text = sdk_setup.setting(variable)
        interval = int(text) if text.isdecimal() and int(text) else int(sdk_setup.DEFAULTS[variable])
        producer = StoreProducer(lambda: self.metrics)
        return PeriodicExportingMetricReader(exporter, interval, metric_producers=[producer])

    def flush(self) -> None:
        sdk_setup.run_briefly(*(provider.force_flush for provider in self._providers), seconds=2.5)

    def shut_down(self, seconds: float = 2.5) -> None:
        sdk_setup.run_briefly(*(provider.shutdown for provider in self._providers), seconds=seconds)


def _resource(launcher_pid: int) -> Resource:
    defaults: dict[str, str | int] = {
        "host.name": socket.gethostname(),
        "telemetry.distro.name": "otel-llm-inference",
        "telemetry.distro.version": __version__,
    }
    ours: dict[str, str | int] = {"process.pid": launcher_pid}
    if not sdk_setup.service_is_named():
        ours["service.name"] = sdk_setup.DEFAULT_SERVICE_NAME
    return Resource(defaults).merge(Resource.create(ours))


def _exporters(signal: str) -> Iterator[Any]:
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    available = entry_points(group=f"opentelemetry_{signal}_exporter")
    for name in sdk_setup.exporter_names(signal):
        try:
            yield available[_OTLP_EXPORTERS[_protocol(signal)] if name == "otlp" else name].load()()
        except KeyError:
            allowed = ", ".join(sorted({*available.names, "none"}))
            logger.warning("%s names %r, which is not installed. Allowed: %s.", variable, name, allowed)
        except Exception as error:
            logger.warning("The %s exporter for %s could not be set up: %s", name, signal, error)


def _protocol(signal: str) -> str:
    for variable in f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL":
        protocol = os.environ.get(variable, "").strip()
        if protocol in _OTLP_EXPORTERS:
            return protocol
        if protocol:
            allowed = ", ".join(_OTLP_EXPORTERS)
            logger.warning("%s=%r is not valid. Allowed: %s. Using the default.", variable, protocol, allowed)
            del os.environ[variable]
    return sdk_setup.DEFAULTS["OTEL_EXPORTER_OTLP_PROTOCOL"]


class _CountingExporter(SpanExporter):
    def __init__(self, exporter: SpanExporter, metrics: Metrics) -> None:
        self._exporter = exporter
        self._metrics = metrics
        self._next_warning = 0.0
        self.taken = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.taken += len(spans)
        result = SpanExportResult.FAILURE
        try:
            result = self._exporter.export(spans)
        finally:
            if result is not SpanExportResult.SUCCESS:
                self._metrics.dropped("export_failed", len(spans))
                if time.monotonic() >= self._next_warning:
                    self._next_warning = time.monotonic() + 600
                    logger.warning(
                        "%d spans were dropped. llm_inference.dropped counts these and any more.", len(spans)
                    )
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


class _CountingProcessor(BatchSpanProcessor):
    """The SDK's batching, with its losses counted."""

    def __init__(self, exporter: SpanExporter, metrics: Metrics) -> None:
        chosen = os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE", "")
        self._room = int(chosen) if chosen.isdecimal() and int(chosen) else QUEUED_SPANS
        self._counting = _CountingExporter(exporter, metrics)
        self._store = metrics
        self._given = 0
        delay = None if "OTEL_BSP_SCHEDULE_DELAY" in os.environ else 500
        batch = None if self._room >= 512 else self._room
        super().__init__(self._counting, self._room, schedule_delay_millis=delay, max_export_batch_size=batch)

    def on_end(self, span: ReadableSpan) -> None:
        if self._given - self._counting.taken >= self._room:
            self._store.dropped("queue_full")
            return
        self._given += 1
        super().on_end(span)
