import gc
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from otel_llm_inference import engines
from otel_llm_inference.engines.transformers import generation
from otel_llm_inference.patching import guard
from otel_llm_inference.settings import Settings
from support import soundness
from support.in_memory import InMemoryReporter, journal_here
from support.telemetry import Telemetry

sys.path.insert(0, str(Path(__file__).parents[2] / "support/rig"))
gc.disable()  # while the tests import torch


class Reporter(InMemoryReporter):
    """The real reporter on the real journal, which it reads only when the test says so."""

    def __init__(self, folder, settings):
        super().__init__(settings, folder)
        self._seen = Telemetry()

    def read(self):
        self.follower.poll(hold_back=0)
        self._seen.exports.clear()
        self.export_to(self._seen)
        self.sent().clear()
        return self._seen


@pytest.fixture(scope="session", autouse=True)
def quick_collections():
    """The engine collects garbage whenever it stops, which takes half a second with torch's objects in it."""
    gc.freeze()
    gc.enable()


@pytest.fixture
def reporter():
    settings = Settings(top_requests=100, step_spans="all")
    with journal_here(settings) as journal, patch.object(generation, "MEASURE_NANOSECONDS", 0):
        engines.install()
        made = Reporter(journal.path.parent, settings)
        try:
            yield made
            assert {name: state for name, state in guard.states().items() if state != "active"} == {}
            soundness.check_schema(made.read())
            assert made.read().total("dropped", {"dropped.reason": "error"}) == 0
        finally:
            engines.uninstall()
            made.follower.finish()
