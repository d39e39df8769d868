import gc
import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest

from otel_llm_inference import engines
from otel_llm_inference.capture import fill, launch
from otel_llm_inference.capture.patching import guard
from otel_llm_inference.engines.transformers import generation
from otel_llm_inference.exporter.follower import Follower
from otel_llm_inference.settings import Settings
from support import soundness
from support.in_memory import NO_THREAD, InMemoryReporter
from support.telemetry import Telemetry

sys.path.insert(0, str(Path(__file__).parents[2] / "support/rig"))
gc.disable()  # while the tests import torch


class Reporter(InMemoryReporter):
    """The real reporter on the real journal, which it reads only when the test says so."""

    def __init__(self, folder, settings):
        super().__init__(settings)
        self.follower = Follower(Path(folder), self.translator)
        self._seen = Telemetry()

    def read(self):
        self.follower.poll(hold_back=0)
        self._seen.exports.clear()
        self.export_to(self._seen)
        self._sent.clear()
        return self._seen


@pytest.fixture(scope="session", autouse=True)
def quick_collections():
    """The engine collects garbage whenever it stops, which takes half a second with torch's objects in it."""
    gc.freeze()
    gc.enable()


@pytest.fixture
def reporter():
    settings = Settings(top_requests=100, step_spans="all", journal_megabytes=1)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, {launch.FOLDER_VARIABLE: folder}),
        patch.object(fill, "SECONDS", 0),
        patch.object(generation, "MEASURE_NANOSECONDS", 0),
    ):
        launch.configure(settings, NO_THREAD)
        engines.install()
        made = Reporter(folder, settings)
        try:
            yield made
            assert {name: state for name, state in guard.states().items() if state != "active"} == {}
            soundness.check_schema(made.read())
            assert made.read().total("dropped", {"dropped.reason": "error"}) == 0
        finally:
            engines.uninstall()
            launch.leave()
            made.follower.finish()
