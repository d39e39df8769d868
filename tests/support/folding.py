"""Feeds events straight to the exporter, on a clock of the test's own."""

from otel_llm_inference.journal import events
from otel_llm_inference.journal.records import Record
from otel_llm_inference.settings import Settings
from support import soundness
from support.in_memory import InMemoryReporter
from support.telemetry import Telemetry

ENGINE = "engine"


class Fold(InMemoryReporter):
    def __init__(self, forensics=None, queued_spans=1 << 20, **settings):
        self.now = 10**12
        self.steps = 0
        super().__init__(Settings(**settings), None, forensics, queued_spans)
        self.feed(events.EngineSeen(ENGINE, ENGINE, "toy", "1", "model"))

    def feed(self, *recorded, pid=1):
        self.exporter.feed([Record(self.now, 0, recorded, pid=pid)])

    def wait(self, seconds):
        self.now += round(seconds * 1e9)
        self.exporter.tick(self.now)

    def arrive(self, *requests):
        for request in requests:
            self.feed(events.RequestQueued(ENGINE, request, "text_completion", 10, None))
            self.feed(events.RequestAdmitted(ENGINE, request, self.steps + 1, 0))

    def step(self, size, seconds=0.01, joined=(), left=()):
        self.steps, start = self.steps + 1, self.now
        self.feed(events.StepScheduled(ENGINE, self.steps, size, joined, left, 0, size))
        self.wait(seconds)
        self.feed(events.StepExecuted(ENGINE, self.steps, 0, start, self.now, None))
        self.feed(events.StepCompleted(ENGINE, self.steps, size))

    def read(self):
        telemetry = Telemetry()
        self.export_to(telemetry)
        soundness.check_schema(telemetry)
        assert telemetry.total("dropped", {"dropped.reason": "error"}) == 0
        return telemetry
