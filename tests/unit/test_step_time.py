"""Steps and the loop's activities, on timelines whose answers are known by construction. Times are in ms."""

import pytest

from otel_llm_inference.journal import events
from otel_llm_inference.journal.records import Record
from support.folding import ENGINE, Fold

CORE, WORKER = 1, 2


class Timeline(Fold):
    def __init__(self):
        super().__init__(step_spans="all")
        self.origin, self.records = self.now, []
        self.work(0, True)

    def ns(self, ms):
        return self.origin + round(ms * 1e6)

    def at(self, ms, event, pid=CORE):
        self.records.append(Record(self.ns(ms), 0, [event], pid=pid))

    def work(self, ms, has_work):
        self.at(ms, events.QueuesChanged(ENGINE, int(has_work), 0))

    def step(self, number, scheduled, launched, arrived, pid=CORE):
        """Scheduling and the outputs take 1 ms each."""
        self.at(scheduled, events.StepScheduled(ENGINE, number, 0, (), (), 0, 1, self.ns(scheduled - 1)))
        self.at(launched, events.StepExecuted(ENGINE, number, 0, self.ns(scheduled), self.ns(launched), None), pid)
        self.at(arrived + 1, events.StepCompleted(ENGINE, number, 1, (), self.ns(arrived)))

    def result(self, end):
        self.exporter.feed(sorted(self.records, key=lambda record: record.time))
        self.exporter.close(self.ns(end))
        seen = self.read()
        spent = {point["engine.activity"]: round(point.value * 1e3) for point in seen.points("engine.time")}
        assert sum(spent.values()) == end
        return [round(span.seconds * 1e3) for span in seen.spans("step")], spent


def test_a_step_begins_when_the_one_before_has_ended():
    run = Timeline()
    run.step(1, 1, 3, 21)
    run.step(2, 4, 6, 41)
    run.step(3, 23, 25, 91)
    run.work(92, False)
    steps, spent = run.result(100)
    assert steps == [20, 20, 50]
    assert spent == {"scheduling": 3, "launching": 6, "device_wait": 80, "outputs": 3, "other": 0, "idle": 8}


def test_a_long_launch_belongs_to_its_own_step_and_not_to_the_one_whose_result_waited():
    run = Timeline()
    run.step(1, 1, 3, 21)
    run.step(2, 4, 6, 323)
    run.step(3, 23, 323, 343)
    steps, spent = run.result(344)
    assert (steps[0], steps[1] <= 20, steps[2], spent["launching"]) == (20, True, 320, 304)


def test_in_a_pipeline_a_step_takes_the_time_of_all_its_stages():
    run = Timeline()
    run.feed(events.EngineDescribed(ENGINE, "settings", {"pipeline_parallel_size": 2}))
    for number, scheduled, arrived in (1, 1, 41), (2, 21, 61), (3, 43, 83), (4, 45, 103):
        run.step(number, scheduled, scheduled + 1, arrived, WORKER)
    steps, spent = run.result(104)
    assert (steps, spent["other"]) == ([40, 40, 40, 42], 0)


@pytest.mark.parametrize(("rest", "most"), [(5, 30), (5000, 3)])
def test_a_result_that_lies_unread_through_a_rest_is_not_charged_for_it(rest, most):
    run = Timeline()
    run.step(1, 1, 3, 21)
    run.step(2, 4, 6, 23 + rest)
    run.work(22, False)
    run.work(22 + rest, True)
    steps, spent = run.result(24 + rest)
    assert (0 < steps[1] <= most, spent["idle"]) == (True, rest)
