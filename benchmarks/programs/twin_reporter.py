"""One more reporter on the journals of a running launch, whose folder is the argument.

For each line of input it finishes its work, and prints its CPU time and the requests that it has counted.
"""

import gc
import os
import select
import sys
import time
from pathlib import Path

from otel_llm_inference import settings
from otel_llm_inference.journal.folder import Journals
from otel_llm_inference.reporter.follower import POLL_SECONDS, Follower
from otel_llm_inference.reporter.otel.pipeline import Pipeline
from otel_llm_inference.reporter.probes.forensics import Forensics
from otel_llm_inference.reporter.signals.exporter import Exporter
from otel_llm_inference.schema import metric

chosen, journals = settings.read(), Journals(Path(sys.argv[1]))
journals.start_draining()
pipeline = Pipeline(os.getpid(), chosen, journals.folder)
follower = Follower(journals, Exporter(chosen, pipeline.spans, pipeline.metrics, Forensics(journals, chosen)))
gc.freeze()
gc.set_threshold(50_000)
while True:
    is_asked = select.select([sys.stdin], [], [], POLL_SECONDS)[0]
    follower.poll()
    if is_asked:
        input()
        pipeline.flush(60)
        durations = pipeline.metrics.snapshot().get(metric.REQUEST_DURATION, {}).values()
        print(time.process_time(), sum(sum(each.counts) for each in durations), flush=True)
