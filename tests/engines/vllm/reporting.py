"""The product in one process: real hooks, journal and reporter, read only when the test says so."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from otel_llm_inference.capture import fill, launch
from otel_llm_inference.capture.patching import guard, patcher
from otel_llm_inference.engines.vllm import scheduler
from otel_llm_inference.exporter.follower import Follower
from otel_llm_inference.journal import layout
from otel_llm_inference.journal.writer import JournalWriter
from otel_llm_inference.settings import Settings
from support.in_memory import NO_THREAD, InMemoryReporter

PREFIX = "llm_inference."


class Reporter(InMemoryReporter):
    def __init__(self, folder, settings):
        super().__init__(settings)
        self.follower = Follower(folder, self.translator)

    def read(self):
        self.follower.poll(hold_back=0)
        self._values = {each.name.removeprefix(PREFIX): series for each, series in self._store.snapshot().items()}

    def series(self, name, *keys):
        """A metric's values by the given attributes."""
        found = {}
        for labels, value in self._values.get(name, {}).items():
            key = tuple(dict(labels)[PREFIX + key] for key in keys)
            found[key[0] if len(key) == 1 else key] = value
        return found

    def value(self, name):
        return self.series(name).get(())

    def spans(self, name):
        return [span for span in self._sent.get_finished_spans() if span.name == PREFIX + name]


def attributes(span):
    return {key.removeprefix(PREFIX): value for key, value in span.attributes.items()}


@contextmanager
def reporting(top_requests=32, ring_bytes=1 << 17):
    settings = Settings(top_requests=top_requests, step_spans="none")
    with tempfile.TemporaryDirectory() as folder, patch.object(fill, "SECONDS", 0):
        launch.configure(settings, NO_THREAD)
        launch._writer = JournalWriter(Path(folder), layout.RING_OFFSET + ring_bytes)
        patcher.apply_on_import(scheduler.HOOKS)
        reporter = Reporter(Path(folder), settings)
        try:
            yield reporter
            assert set(guard.states().values()) == {"active"}, guard.states()
            reporter.read()
            assert reporter.series("dropped", "dropped.reason")["error"] == 0
        finally:
            launch.leave()
            reporter.follower.finish()
            patcher.remove_all()
