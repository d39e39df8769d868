"""The product in one process: real hooks, journal and reporter, read only when the test says so."""

import json
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from otel_llm_inference.engines.vllm.core import scheduler
from otel_llm_inference.patching import guard, patcher
from otel_llm_inference.recording import otlp_json
from otel_llm_inference.report.load.reading import read
from otel_llm_inference.settings import Settings
from support.in_memory import InMemoryReporter, journal_here

PREFIX = "llm_inference."


class Reporter(InMemoryReporter):
    def read(self):
        self.follower.poll(hold_back=0)
        self._values = {each.name.removeprefix(PREFIX): series for each, series in self.store.snapshot().items()}

    def series(self, name, *keys):
        """A metric's values by the given attributes."""
        found = {}
        for labels, value in self._values.get(name, {}).items():
            key = tuple(dict(labels)[PREFIX + key] for key in keys)
            found[key[0] if len(key) == 1 else key] = value
        return found

    def value(self, name):
        return self.series(name).get(())

    def recorded(self):
        """All that it has sent, as the report reads it."""
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:

            def write(signal, message):
                print(json.dumps(otlp_json.from_protobuf(signal, message.SerializeToString())), file=file, flush=True)

            self.export_to(SimpleNamespace(add_spans=partial(write, "traces"), add_metrics=partial(write, "metrics")))
            return read([Path(file.name)])

    def spans(self, name):
        return self.sdk_spans(name)


def attributes(span):
    return {key.removeprefix(PREFIX): value for key, value in span.attributes.items()}


@contextmanager
def reporting(top_requests=32, ring_bytes=1 << 17, measures_fill=True):
    settings = Settings(top_requests=top_requests, step_spans="none")
    with journal_here(settings, ring_bytes, measures_fill) as journal:
        patcher.apply_on_import(scheduler.HOOKS)
        reporter = Reporter(settings, journal.path.parent)
        reporter.journal, reporter.measures_fill = journal, measures_fill
        try:
            yield reporter
            assert set(guard.states().values()) == {"active"}, guard.states()
            reporter.read()
            assert reporter.series("dropped", "dropped.reason")["error"] == 0
        finally:
            reporter.follower.finish()
            patcher.remove_all()
