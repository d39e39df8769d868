"""Feeds facts straight to the translator, on a clock of the test's own."""

from otel_llm_inference.journal import events
from otel_llm_inference.settings import Settings
from support import soundness
from support.in_memory import InMemoryReporter
from support.telemetry import Telemetry

ENGINE = "engine"


class Translation(InMemoryReporter):
    def __init__(self, forensics=None, **settings):
        self.now = 10**12
        self.steps = 0
        super().__init__(Settings(**settings), forensics)
        self.feed(events.EngineSeen(ENGINE, ENGINE, "toy", "1", "model"))

    def feed(self, *told, pid=1):
        for fact in told:
            self.translator.feed(fact, self.now, pid)

    def wait(self, seconds):
        self.now += round(seconds * 1e9)
        self.translator.tick(self.now)

    def arrive(self, *requests):
        for request in requests:
            self.feed(events.RequestQueued(ENGINE, request, "text_completion", 10, None))
            self.feed(events.RequestAdmitted(ENGINE, request, self.steps + 1, 0))

    def step(self, size, seconds=0.01, joined=(), left=()):
        self.steps, start = self.steps + 1, self.now
        self.feed(events.StepScheduled(ENGINE, self.steps, size, joined, left, 0, size))
        self.wait(seconds)
        self.feed(events.StepExecuted(ENGINE, self.steps, 0, start, self.now, None))
        self.feed(events.StepCompleted(ENGINE, self.steps, joined, left, size))

    def read(self):
        telemetry = Telemetry()
        self.export_to(telemetry)
        soundness.check_schema(telemetry)
        assert telemetry.total("dropped", {"dropped.reason": "error"}) == 0
        return telemetry
