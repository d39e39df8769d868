"""The reporter's own SDK, built from the standard `OTEL_*` variables."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider, sampling

from otel_llm_inference.launch import under_run
from otel_llm_inference.log import logger
from otel_llm_inference.otel_setup import destinations, sdk_setup
from otel_llm_inference.redaction import redacted
from otel_llm_inference.reporter.otel import span_settings, stores
from otel_llm_inference.reporter.otel.answers import Signal
from otel_llm_inference.reporter.otel.connection import EXPORTERS, Connection, connect, name_of
from otel_llm_inference.reporter.otel.instruments import mirror_on_instruments
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.otlp import OtlpSink
from otel_llm_inference.reporter.otel.periodic_reader import periodic_reader
from otel_llm_inference.reporter.otel.sdk_spans import ExporterSink
from otel_llm_inference.reporter.otel.span_queue import Batching, Sink, SpanQueue
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.settings import Settings
from otel_llm_inference.version import __version__

BRIEF_SECONDS = 2.5  # for a wait that holds something up
PATIENCE_SECONDS = 12.0  # with no export that succeeds: a little more than the exporters' own default
RECORDED_QUEUE_SPANS = 400_000
_LAST_METRICS_SECONDS = 0.3


class Pipeline:
    """The reporter's sampler, span queues and metric readers. Under `run`, the recording takes their place."""

    def __init__(self, launcher_pid: int, settings: Settings, launch: Path) -> None:
        resource = resource_of(launcher_pid)
        self.metrics = Metrics(is_fine=under_run.is_on())
        batching = span_settings.batching()
        if under_run.is_on() and not os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE"):
            batching = batching._replace(queued_spans=RECORDED_QUEUE_SPANS)
        self._recorder = stores.recording(launch, resource.attributes, self.metrics, batching.queued_spans)
        with destinations.ours_in_force():
            self._span_exporters = [] if self._recorder else list(_exporters("traces"))
        queues = [self._started_queue(each, resource, batching) for each in self._span_exporters]
        # A provider is the public way to the sampler that the variables name.
        tracers = TracerProvider(resource=resource, shutdown_on_exit=False, span_limits=SpanLimits(*[0] * 8))
        keeps_all = under_run.is_on() and not os.environ.get("OTEL_TRACES_SAMPLER")
        history = self._recorder or stores.history(settings, launch, resource.attributes, self.metrics)
        self.spans = Spans(queues, sampling.ALWAYS_ON if keeps_all else tracers.sampler, self.metrics, history)
        self._meters: list[MeterProvider] = []
        for exporter in () if self._recorder else _exporters("metrics"):
            is_pulled = isinstance(exporter, MetricReader)  # such a reader takes no producer
            reader = exporter if is_pulled else periodic_reader(self.metrics, exporter, _export_interval())
            self._meters.append(MeterProvider([reader], resource, shutdown_on_exit=False))
            if is_pulled:
                mirror_on_instruments(self.metrics, self._meters[-1])

    def _started_queue(self, exporter: Any, resource: Resource, batching: Batching) -> SpanQueue:
        sink: Sink = (OtlpSink if isinstance(exporter, Connection) else ExporterSink)(exporter, resource)
        queue = SpanQueue(span_settings.limited(sink), self.metrics, batching, name_of(exporter))
        queue.start()
        return queue

    @property
    def unsent(self) -> int:
        if self._recorder:
            return self._recorder.unwritten
        return max((queue.unsent for queue in self.spans.queues), default=0)

    def flush(self, seconds: float = BRIEF_SECONDS) -> None:
        spans = [partial(queue.flush, seconds) for queue in self.spans.queues]
        spans += [partial(history.flush)] if (history := self.spans.history) else []
        sdk_setup.run_briefly(*spans, *(meters.force_flush for meters in self._meters), seconds=seconds)

    def end_store(self, may_go_on: Callable[[], bool]) -> None:
        """A recording gets its backlog for as long as its writes succeed."""
        if recorder := self._recorder:
            began = time.monotonic()
            (writing := threading.Thread(target=recorder.close, args=(True,), daemon=True)).start()
            writing.join(BRIEF_SECONDS)  # even if time is up
            while (
                writing.is_alive()
                and may_go_on()
                and time.monotonic() < max(began, recorder.written_at) + PATIENCE_SECONDS
            ):
                writing.join(0.2)
        else:
            self.spans.end_history(PATIENCE_SECONDS, has_ended=True)

    def drain(self, may_go_on: Callable[[], bool]) -> bool:
        """Send the metrics at once, and spans for as long as their exports succeed. Return whether all were sent."""
        began = time.monotonic()
        for meters in self._meters if self.unsent else ():
            threading.Thread(target=meters.force_flush, daemon=True).start()
        for queue in self.spans.queues:
            while queue.unsent and may_go_on():
                if time.monotonic() >= max(began, queue.last_success, queue.not_before) + PATIENCE_SECONDS:
                    break
                queue.flush(0.2)
        return not self.unsent

    def shut_down(self, seconds: float, has_ended: bool) -> None:
        """The last metrics count the spans that are given up, and bear the end mark if every event was read."""
        for queue in self.spans.queues:
            queue.close()
        self.metrics.has_ended = has_ended
        seconds = max(_LAST_METRICS_SECONDS, seconds)
        last_metrics = (partial(meters.shutdown, seconds * 1000) for meters in self._meters)
        sdk_setup.run_briefly(*last_metrics, *(each.shutdown for each in self._span_exporters), seconds=seconds)


def _export_interval() -> int:
    variable = "OTEL_METRIC_EXPORT_INTERVAL"
    text = sdk_setup.setting(variable)
    return int(text) if text.isdecimal() and int(text) else int(sdk_setup.DEFAULTS[variable])


def resource_of(launcher_pid: int) -> Resource:
    defaults: dict[str, str | int] = {
        "host.name": socket.gethostname(),
        "telemetry.distro.name": "otel-llm-inference",
        "telemetry.distro.version": __version__,
    }
    ours: dict[str, str | int] = {"process.pid": launcher_pid}
    if not sdk_setup.service_is_named():
        ours["service.name"] = sdk_setup.DEFAULT_SERVICE_NAME
    return Resource(defaults).merge(Resource.create(ours))


def _exporters(signal: Signal) -> Iterator[Any]:
    """A `Connection` stands for each OTLP exporter."""
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    available = entry_points(group=f"opentelemetry_{signal}_exporter")
    for name in sdk_setup.exporter_names(signal):
        try:
            entry = available[EXPORTERS[_protocol(signal)] if name == "otlp" else name]
            yield _connection(signal, entry.name) or entry.load()()
        except KeyError:
            allowed = ", ".join(sorted({*available.names, "none"}))
            logger.warning("%s names %r, which is not installed. Allowed: %s.", variable, name, allowed)
        except Exception as error:
            logger.warning("The %s exporter for %s could not be set up: %s", name, signal, redacted(str(error)))


def _connection(signal: Signal, exporter_name: str) -> Connection | None:
    for protocol, name in EXPORTERS.items():
        if name == exporter_name:
            try:
                return connect(signal, protocol)
            except sdk_setup.SdkChanged as change:
                change.warn()
    return None


def _protocol(signal: str) -> str:
    for variable in f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL":
        protocol = os.environ.get(variable, "").strip()
        if protocol in EXPORTERS:
            return protocol
        if protocol:
            allowed = ", ".join(EXPORTERS)
            logger.warning("%s=%r is not valid. Allowed: %s. Using the default.", variable, protocol, allowed)
            del os.environ[variable]
    return sdk_setup.DEFAULTS["OTEL_EXPORTER_OTLP_PROTOCOL"]
