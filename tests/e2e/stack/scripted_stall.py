"""A stand-in for a stuck engine, through the reporter's SDK: first ordinary spans, then stalls in the same traces."""

import os
import sys
import time
from pathlib import Path

from otel_llm_inference import ids
from otel_llm_inference.reporter.otel.pipeline import Pipeline
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.settings import Settings

pipeline, labels, is_stuck = (
    Pipeline(os.getpid(), Settings(history_megabytes=0), Path()),
    ((attr.MODEL, "stuck"),),
    sys.argv[1] == "stuck",
)
if is_stuck:
    for kind in "step", "server":
        pipeline.metrics.add(metric.STALLS, (*labels, (attr.STALL_KIND, kind)))
    pipeline.metrics.observe(lambda: [(metric.STALL_AGE, labels, 42.0)])
for number in range(10):  # so many that sampling cannot keep them all by chance
    own, now = ids.child_of(ids.of_step("stuck", number)), time.monotonic_ns()
    pipeline.spans.send(span.STALL if is_stuck else span.STEP, own, None, now, now, {})
pipeline.drain(lambda: True)
pipeline.shut_down(30, has_ended=True)
