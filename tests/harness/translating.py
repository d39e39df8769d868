"""Feeds facts straight to the translator, on a clock of the test's own."""

from harness import soundness
from harness.in_memory import InMemoryReporter
from harness.telemetry import Telemetry
from otel_llm_inference import facts
from otel_llm_inference.settings import Settings

ENGINE = "engine"


class Translation(InMemoryReporter):
    def __init__(self, witness=None, **settings):
        self.now = 10**12
        self.steps = 0
        super().__init__(Settings(**settings), witness)
        self.feed(facts.EngineSeen(ENGINE, ENGINE, "toy", "1", "model"))

    def feed(self, *told, pid=1):
        for fact in told:
            self.translator.feed(fact, self.now, pid)

    def wait(self, seconds):
        self.now += round(seconds * 1e9)
        self.translator.tick(self.now)

    def arrive(self, *requests):
        for request in requests:
            self.feed(facts.RequestQueued(ENGINE, request, "text_completion", 10, None))
            self.feed(facts.RequestAdmitted(ENGINE, request, self.steps + 1, 0))

    def step(self, size, seconds=0.01, joined=(), left=()):
        self.steps, start = self.steps + 1, self.now
        self.feed(facts.StepScheduled(ENGINE, self.steps, size, joined, left, 0, size))
        self.wait(seconds)
        self.feed(facts.StepExecuted(ENGINE, self.steps, 0, start, self.now, None))
        self.feed(facts.StepCompleted(ENGINE, self.steps, joined, left, size))

    def read(self):
        telemetry = Telemetry()
        self.export_to(telemetry)
        soundness.check_schema(telemetry)
        assert telemetry.total("dropped", {"dropped.reason": "error"}) == 0
        return telemetry
