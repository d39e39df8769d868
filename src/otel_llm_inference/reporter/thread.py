"""The reporter as a thread of the launching process."""

import os
import threading
import time
from pathlib import Path

from opentelemetry import metrics, trace
from opentelemetry.sdk.trace import sampling

from otel_llm_inference.blackbox import salvage
from otel_llm_inference.journal.folder import Journals
from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.launch import under_run
from otel_llm_inference.otel_setup import sdk_setup
from otel_llm_inference.reporter.follower import POLL_SECONDS, Follower
from otel_llm_inference.reporter.otel import producer, stores
from otel_llm_inference.reporter.otel.instruments import mirror_on_instruments
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.pipeline import Pipeline, resource_of
from otel_llm_inference.reporter.otel.sdk_spans import ProviderSink
from otel_llm_inference.reporter.otel.span_queue import Batching, SpanQueue
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.probes.forensics import Forensics
from otel_llm_inference.reporter.signals.exporter import Exporter
from otel_llm_inference.reporter.upkeep import Upkeep
from otel_llm_inference.settings import Settings


class _CallersProviders:
    """In place of a `Pipeline`. The global provider stands in for one that is left out."""

    def __init__(
        self,
        tracers: trace.TracerProvider | None,
        meters: metrics.MeterProvider | None,
        settings: Settings,
        launch: Path,
    ) -> None:
        tracers, self.metrics = tracers or trace.get_tracer_provider(), Metrics()
        self._queue = SpanQueue(
            ProviderSink(tracers), self.metrics, Batching(batch_spans=1)
        )  # theirs does the batching
        self._queue.start()
        history = stores.history(settings, launch, resource_of(os.getpid()).attributes, self.metrics)
        self.spans = Spans([self._queue], getattr(tracers, "sampler", sampling.DEFAULT_ON), self.metrics, history)
        if not producer.offer(self.metrics):
            mirror_on_instruments(self.metrics, meters or metrics.get_meter_provider())

    def flush(self, seconds: float) -> None:
        self._queue.flush(seconds)

    def shut_down(self, seconds: float, has_ended: bool) -> None:
        self._queue.close()
        self.metrics.has_ended = has_ended


class ReporterThread:
    """A reporter in this process. It starts at once."""

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        tracers: trace.TracerProvider | None,
        meters: metrics.MeterProvider | None,
    ) -> None:
        self._settings, self._journals = settings, Journals(folder)
        if tracers or meters:  # the variables and the exporters are then the caller's business
            sdk_setup.quieten_limits()
        else:
            sdk_setup.quieten_exporters()
        self._pipeline = (
            _CallersProviders(tracers, meters, settings, folder)
            if tracers or meters
            else Pipeline(os.getpid(), settings, folder)
        )
        self._heartbeat = Heartbeat.of(folder)
        self._heartbeat.take()
        forensics = Forensics(self._journals, settings)
        exporter = Exporter(settings, self._pipeline.spans, self._pipeline.metrics, forensics)
        self._follower = Follower(self._journals, exporter, self._heartbeat)
        self._has_read_all = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="otel-llm-inference reporter", daemon=True)
        self._journals.start_draining()
        self._upkeep = Upkeep(folder, self._heartbeat, on_replaced=self._stop.set)
        self._thread.start()

    def _run(self) -> None:
        salvage.sweep(self._settings, self._journals.folder)
        while not self._stop.wait(POLL_SECONDS):
            self._follower.poll()
        self._follower.finish()
        self._has_read_all = True

    def finish(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._stop.set()
        self._thread.join(seconds)
        self._upkeep.stop()
        self._journals.remove_folder()
        self._heartbeat.close()
        has_read_all = self._has_read_all
        self._pipeline.spans.end_history(max(0, deadline - time.monotonic()) / 2, has_read_all)
        self._pipeline.flush(max(0, deadline - time.monotonic()))
        self._pipeline.shut_down(deadline - time.monotonic(), has_read_all)
        if has_read_all:
            under_run.withdraw(self._journals.folder)
