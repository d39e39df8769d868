import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from otel_llm_inference import engines
from otel_llm_inference.patching import guard
from otel_llm_inference.settings import Settings
from support.in_memory import InMemoryReporter, journal_here

# vLLM looks for its platform as it is imported.
sys.path.insert(0, str(Path(__file__).parents[2] / "support/rig/v0"))
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(VLLM_USE_V1="0", VLLM_LOGGING_LEVEL="CRITICAL")
PREFIX = "llm_inference."


class Reported(InMemoryReporter):
    """What the real reporter makes of the real journal, read only when the test says so."""

    def __init__(self, folder, settings):
        super().__init__(settings, folder)

    def catch_up(self):
        self.follower.poll(hold_back=0)
        self._metrics = {metric.name: series for metric, series in self.store.snapshot().items()}

    def metric(self, name, *keys):
        series = self._metrics.get(PREFIX + name, {})
        return {tuple(dict(labels)[PREFIX + key] for key in keys): value for labels, value in series.items()}

    def spans(self, name):
        self.catch_up()
        named = [span.attributes for span in self.sdk_spans(name)]
        return [{key.removeprefix(PREFIX): value for key, value in each.items()} for each in named]


@contextmanager
def _instrumented():
    settings = Settings(top_requests=100, step_spans="all")
    with journal_here(settings) as journal:
        engines.install()
        reported = Reported(journal.path.parent, settings)
        try:
            yield reported
            assert set(guard.states().values()) == {"active"}, guard.states()
            reported.catch_up()
            assert reported.metric("dropped", "dropped.reason")["error",] == 0
        finally:
            engines.uninstall()
            reported.follower.finish()


@pytest.fixture(scope="session")
def instrumented():
    return _instrumented
