"""A reporter's history without its thread: the test says what happened, and when a chunk is written."""

import itertools
import time

from otel_llm_inference.reporter.otel.history import History
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.span import Span
from otel_llm_inference.reporter.otel.span_queue import Priority
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.store.folder import Folder, Limits

ENGINE = {attr.ENGINE_NAME: "made-up", attr.ENGINE_INDEX: 0, attr.MODEL: "tiny"}
LABELS = tuple(ENGINE.items())
_ids = itertools.count(1)


class Keeper:
    def __init__(self, folder, launch="one", limits=None):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self.metrics = Metrics()
        where = Folder(folder, launch, limits or Limits(1 << 30))
        self.history = History(where, launch, {"process.pid": 1}, self.metrics, lambda: None)

    def span(self, name, attributes, seconds=0.1, phase=None):
        end, own = time.monotonic_ns(), next(_ids)
        made = [Span(name, own, own, None, end - round(seconds * 1e9), end, ENGINE | attributes)]
        made += [Span(phase, own, next(_ids), own, end - round(seconds * 1e9), end, {})] if phase else []
        self.history.put(len(made), lambda: made, Priority.ORDINARY)

    def serve(self, *ids, seconds=0.1, more=None, phase=None):
        for id in ids:
            self.span(span.REQUEST, {attr.REQUEST_ID: id, attr.OUTPUT_TOKENS: 10} | (more or {}), seconds, phase)
            self.metrics.record(metric.REQUEST_DURATION, LABELS, seconds)
            self.metrics.add(metric.TOKENS, (*LABELS, (attr.TOKEN_TYPE, "output")), 10)

    def write(self):
        """Returns a time between this chunk and the next, as a user would write it."""
        self.history.flush()
        time.sleep(0.002)
        now = time.time()
        time.sleep(0.002)
        return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now)) + f"{now % 1:.6f}Z"[1:]

    def end(self):
        self.history.close(has_ended=True)
