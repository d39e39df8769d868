"""The reporter is killed, stopped or too slow."""

import os
import signal
from contextlib import suppress

import pytest

from e2e.faults.toy import Toy

pytestmark = pytest.mark.engine


def request_ids(run):
    return sorted(span["request.id"] for span in run.telemetry.spans("request"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_it_is_replaced_and_nothing_is_sent_twice(tmp_path, number):
    code = "serve(['before']); serve(['during'], at(5, lambda: pause('step'))); serve(['after']); pause('end')"
    with Toy(tmp_path, code) as run:
        run.reach("step")
        run.wait_for(lambda: request_ids(run) and run.telemetry.exports, "the first request")
        run.wait_for(lambda: run.telemetry.samples("step.duration") == 24, "the steps so far")
        os.kill(first := run.reporter(), number)
        run.release("step")
        run.reach("end")  # the engine has not waited
        run.reporter(other_than=first)
        run.release("end")
        run.finish(healthy=False)
    assert request_ids(run) == ["after", "before", "during"]
    assert run.telemetry.span("request", {"request.id": "during"})["request.device_blocks.peak"] == 6
    assert len(run.telemetry.spans("startup")) == 1
    assert run.telemetry.samples("step.duration") == 60 - 24
    assert (
        run.telemetry.total("dropped") == run.telemetry.total("dropped", {"dropped.reason": "reporter_replaced"}) == 1
    )
    run.wait_until_nothing_is_left()


def test_after_an_overrun_the_kv_figures_become_right_again(tmp_path):
    code = """
pause('start')
engine.add_request('holder', prompt_tokens=9)
engine.set_blocks('holder', device=[4000, 4001, 4002])
for round in range(300): serve([f'{round}-{at}' for at in range(3)])
pause('overrun')
while not Path('end.go').exists():
    with engine.step(decode=['holder']): time.sleep(0.01)
"""
    with Toy(tmp_path, code, {"OTEL_LLM_INFERENCE_JOURNAL_MEGABYTES": 1}) as run:
        run.wait_for(lambda: run.telemetry.exports, "metrics")
        os.kill(reporter := run.reporter(), signal.SIGSTOP)
        run.release("start")
        run.reach("overrun")
        os.kill(reporter, signal.SIGCONT)
        run.release("overrun")

        def holders():
            return {point["request.id"]: point.value for point in run.telemetry.points("kv_cache.request.usage")}

        run.wait_for(lambda: holders() == {"holder": 3, "other": 0}, "the holders")
        assert run.telemetry.total("kv_cache.usage", {"kv_cache.state": "active"}) == 3
        run.release("end")
        run.finish(healthy=False)
    assert run.telemetry.total("dropped", {"dropped.reason": "overrun"}) > 0
    assert run.telemetry.total("dropped", {"dropped.reason": "error"}) == 0


def test_one_that_is_stopped_as_the_engine_exits_is_not_left_behind(tmp_path):
    """It would hold the engine's stdout open for ever, with nobody left to replace it."""
    with Toy(tmp_path, "serve(); pause('end')") as run:
        run.reach("end")
        os.kill(reporter := run.reporter(), signal.SIGSTOP)
        run.release("end")
        run.process.wait()
        try:
            run.wait_until_nothing_is_left()
        finally:
            with suppress(ProcessLookupError):
                os.kill(reporter, signal.SIGCONT)
        assert request_ids(run.finish()) == ["a", "b", "c"]
