"""The reporter as a thread of the launching process."""

import os
import threading
import time
from pathlib import Path

from opentelemetry import metrics, trace

from otel_llm_inference.blackbox import salvage
from otel_llm_inference.exporter import producer
from otel_llm_inference.exporter.follower import POLL_SECONDS, Follower
from otel_llm_inference.exporter.forensics import Forensics
from otel_llm_inference.exporter.instruments import mirror_on_instruments
from otel_llm_inference.exporter.metrics import Metrics
from otel_llm_inference.exporter.pipeline import Pipeline
from otel_llm_inference.exporter.spans import Spans
from otel_llm_inference.exporter.translator import Translator
from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.settings import Settings


class ReporterThread:
    def __init__(
        self,
        folder: Path,
        settings: Settings,
        tracers: trace.TracerProvider | None,
        meters: metrics.MeterProvider | None,
    ) -> None:
        self._pipeline = None if tracers or meters else Pipeline(os.getpid())
        if self._pipeline is not None:
            spans, store = self._pipeline.spans, self._pipeline.metrics
        else:
            spans, store = Spans(tracers or trace.get_tracer_provider()), Metrics()
            if not producer.offer(store):
                mirror_on_instruments(store, meters or metrics.get_meter_provider())
        self._settings, self._folder = settings, folder
        self._heartbeat = Heartbeat.of(folder)
        self._heartbeat.take()
        self._follower = Follower(
            folder, Translator(settings, spans, store, Forensics(folder, settings)), self._heartbeat
        )
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="otel-llm-inference reporter", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        salvage.sweep(self._settings, self._folder)
        while not self._stop.wait(POLL_SECONDS):
            self._follower.poll()
        self._follower.finish()

    def finish(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._stop.set()
        self._thread.join(seconds)
        self._follower.remove_folder()
        self._heartbeat.close()
        if self._pipeline is not None:
            self._pipeline.shut_down(deadline - time.monotonic())
