"""An error in one notice costs that notice, and nothing else that the state has to do."""

from otel_llm_inference.journal import events
from otel_llm_inference.journal.records import Record
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.observer import Observer
from otel_llm_inference.state.turnover import MAX_ENDED_INSTANCES


class Failing(Observer):
    def __init__(self):
        self.ended, self.errors = [], 0

    def compile_ended(self, *_):
        raise ValueError

    scheduler_ended = compile_ended

    def task_ended(self, task, event):
        self.ended.append(task.began.name)

    def startup_ended(self, *_):
        self.ended.append("startup")

    def fold_failed(self, error):
        self.errors += 1


def test_a_dead_processs_other_work_is_still_ended():
    launch = Launch(observer := Failing())
    task = events.TaskBegan(1, 3, 2, "warmup", 0, None, None)
    compile = events.CompileBegan(1, 4, 3, 0, "torch", "warmup", None, None, None, {})
    launch.feed([Record(1, 1, [events.StartupBegan(1, 2, 0), task, compile], pid=7)])
    launch.process_ended(7, 2)
    assert (observer.ended, observer.errors, launch.preparation.open) == (["warmup", "startup"], 1, {})


def test_ended_engines_are_still_forgotten():
    launch = Launch(Failing())
    for pid in range(1, 30):
        launch.feed([Record(pid, 1, [events.EngineSeen(str(pid), str(pid), "toy", "1", "model")], pid=pid)])
        launch.process_ended(pid, pid)
        launch.tick(pid)
    assert len(launch.engines) == MAX_ENDED_INSTANCES
