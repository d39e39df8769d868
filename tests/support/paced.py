"""A scripted scheduler whose steps take exactly what a test says, on the fold's own clock."""

from otel_llm_inference.journal import events
from support.folding import ENGINE, Fold


class Paced(Fold):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.batch, self._joined = [], []

    def join(self, id, prompt=10, tenant=None):
        self.feed(events.RequestReceived(ENGINE, id, id, self.now, None, tenant=tenant))
        self.feed(events.RequestQueued(ENGINE, id, "text_completion", prompt, None))
        self.admit(id)

    def admit(self, id):
        self.batch.append(id)
        self._joined.append(id)
        self.feed(self._queues())
        self.feed(events.RequestAdmitted(ENGINE, id, self.steps + 1, 0))

    def run(self, count=1, seconds=0.02, prefills=None, meanwhile=lambda: None):
        for _ in range(count):
            number = self.launch(prefills=prefills)
            self.wait(seconds)
            meanwhile()
            self.pick_up(number)

    def launch(self, seconds=0, prefills=None):
        self.steps, start, prefills = self.steps + 1, self.now, prefills or {}
        work = sum(prefills.values()), len(self.batch) - len(prefills), start, prefills
        self.feed(events.StepScheduled(ENGINE, self.steps, len(self.batch), self._joined, (), *work))
        self.now += round(seconds * 1e9)
        self.feed(events.StepExecuted(ENGINE, self.steps, 0, start, self.now, None))
        self._joined = []
        return self.steps

    def pick_up(self, number):
        self.feed(events.StepCompleted(ENGINE, number, len(self.batch), (), self.now))

    def leave(self, *ids, reason="length"):
        for id in ids or [*self.batch]:
            self.batch.remove(id)
            self.feed(events.RequestFinished(ENGINE, id, reason, 5, 15), self._queues())
            self.feed(events.RequestAnswered(ENGINE, id, reason, 5))

    def result(self):
        self.leave()
        self.wait(2)
        return self.read()

    def _queues(self):
        return events.QueuesChanged(ENGINE, len(self.batch), 0)
