"""One scripted run through the real reporter, as a Collector's file, under any sampler, temporality or clock."""

import json
import os
import random
from typing import NamedTuple
from unittest.mock import patch

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics
from opentelemetry.sdk.trace import sampling

from otel_llm_inference.journal import events
from otel_llm_inference.journal.records import Record
from otel_llm_inference.recording import otlp_json
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.producer import StoreProducer
from otel_llm_inference.reporter.otel.span_queue import Batching, SpanQueue
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.signals.exporter import Exporter
from otel_llm_inference.settings import Settings
from support.in_memory import RESOURCE, decoded

ENGINE = "engine"
EPOCH = 1_800_000_000 * 10**9
SAMPLERS = {
    "always_on": (sampling.ALWAYS_ON, 0),
    "always_off": (sampling.ALWAYS_OFF, 0),
    "5%": (sampling.TraceIdRatioBased(0.05), 0),
    "5% and slow": (sampling.TraceIdRatioBased(0.05), 1),
}


class Setup(NamedTuple):
    temporality: str = "cumulative"
    sampler: str = "always_on"
    is_fine: bool = False  # its buckets are those of `run`
    clock_step: float = 0  # seconds, at the point where the script says


class Run:
    def __init__(self, setup):
        self.setup, self.now, self.epoch, self.steps, self.lines = setup, 10**12, EPOCH, 0, []

    def record(self, script, path):
        sampler, keep_slow_seconds = SAMPLERS[self.setup.sampler]
        with (
            patch.dict(os.environ, OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE=self.setup.temporality),
            patch("time.monotonic_ns", lambda: self.now),
            patch("time.time_ns", lambda: self.now + self.epoch),
        ):
            store = Metrics(self.setup.is_fine)
            self._queue, self._producer = SpanQueue(self._send, store, Batching()), StoreProducer(lambda: store)
            with patch("random.Random", lambda make=random.Random: make(0)):
                spans = Spans([self._queue], sampler, store)
            self._exporter = Exporter(Settings(keep_slow_seconds=keep_slow_seconds), spans, store)
            self.feed(events.EngineSeen(ENGINE, ENGINE, "toy", "1", "model"), events.QueuesChanged(ENGINE, 0, 0))
            self.wait(1)
            script(self)
            self._exporter.close(self.now)
            store.has_ended = True
            self.export()
        path.write_text("".join(f"{json.dumps(each)}\n" for each in self.lines))
        return path

    def _send(self, spans, epoch):
        self.lines.append(otlp_json.from_protobuf("traces", decoded(list(spans), epoch).SerializeToString()))
        return True

    def export(self):
        self.now += 1000
        while self._queue.send_batch():
            pass
        request = encode_metrics(MetricsData([ResourceMetrics(RESOURCE, self._producer.produce(), "")]))
        self.lines.append(otlp_json.from_protobuf("metrics", request.SerializeToString()))

    def step_clock(self):
        self.epoch += round(self.setup.clock_step * 1e9)

    def feed(self, *recorded):
        self._exporter.feed([Record(self.now, 0, recorded, pid=1)])

    def wait(self, seconds):
        self.now += round(seconds * 1e9)

    def serve(self, name, count, steps, reason="length", queued=0.0, preempts=False, error=None):
        """A batch that arrives together, waits, runs steps of these lengths, and ends for that reason."""
        ids = [f"{name}-{at}" for at in range(count)]
        self.feed(*(events.RequestQueued(ENGINE, id, "text_completion", 10, None) for id in ids))
        self.wait(queued)
        for at, seconds in enumerate(steps):
            self.steps, start, joined = self.steps + 1, self.now, [] if at else ids
            self.feed(*(events.RequestAdmitted(ENGINE, id, self.steps, 0) for id in joined))
            self.feed(events.StepScheduled(ENGINE, self.steps, count, joined, [], 0, count))
            self.wait(seconds)
            self.feed(events.StepExecuted(ENGINE, self.steps, 0, start, self.now, error))
            self.feed(events.StepCompleted(ENGINE, self.steps, count))
        if preempts:
            self.feed(events.RequestPreempted(ENGINE, ids[0], self.steps + 1, "recompute", 12, 1, None, None))
        self.feed(*(events.RequestFinished(ENGINE, id, reason, len(steps), 10 + len(steps)) for id in ids))
        self.export()
