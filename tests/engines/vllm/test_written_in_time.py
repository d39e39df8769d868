"""A scheduler call's events are written together. None may wait for long, or be written again and again."""

import sys
from unittest.mock import patch

import pytest

from engines.vllm.cases import Arrival, Case
from engines.vllm.reporting import reporting
from engines.vllm.traffic import Traffic
from otel_llm_inference.journal import events, tail
from otel_llm_inference.patching import guard

pytestmark = pytest.mark.engine
CROWDED = Case([Arrival(turn, own_tokens=20, max_tokens=26) for turn in range(20)], spare_blocks=3)


def written(reporter, kind):
    with reporter.journal.path.open("rb") as file:
        return [event for record in tail.read(file).records for event in record.events if type(event) is kind]


def test_a_preemption_is_written_before_its_step_is_scheduled():
    with reporting(ring_bytes=1 << 20) as reporter:
        traffic, seen = Traffic(CROWDED), []
        finish_scheduling = traffic.scheduler._update_after_schedule

        def look(output):
            seen.append((len(written(reporter, events.RequestPreempted)), traffic.reached["preemption"]))
            finish_scheduling(output)

        traffic.scheduler._update_after_schedule = look
        for _ in traffic.play():
            if traffic.reached["preemption"] > 2:
                break
    assert seen[-1][1] > 0
    assert all(ours == theirs for ours, theirs in seen)


def test_a_hook_that_still_works_is_heard_when_the_others_have_stopped():
    with reporting(ring_bytes=1 << 20) as reporter:
        traffic = Traffic(CROWDED)
        counts = traffic.scheduler.get_request_counts

        def changed_for_us():
            return None if sys._getframe(1).f_globals["__name__"].startswith("otel_llm_inference") else counts()

        with patch.object(traffic.scheduler, "get_request_counts", changed_for_us):
            list(traffic.play())
        assert guard.states()["vllm.scheduler.schedule"] == "stopped"
        assert len(written(reporter, events.RequestPreempted)) == traffic.reached["preemption"] > 0
        guard.reset()  # these failures were meant
        guard.guard("vllm.scheduler.preempt").applied()


def test_a_snapshot_larger_than_a_quarter_of_the_journal_is_not_taken_in_every_step():
    with reporting(ring_bytes=1 << 16) as reporter:
        traffic, after = Traffic(Case([Arrival()], block_size=16, spare_blocks=2000, token_budget=4096)), set()
        for number in range(32):
            traffic.add(str(number).ljust(200, "x"), [5 + number] * 17, Arrival(max_tokens=40))
        for _ in range(20):
            traffic.schedule()
            traffic.update()
            reporter.read()
            after |= {
                max(outputs for _, outputs in each.started.values()) for each in written(reporter, events.Snapshot)
            }
    assert 0 < len(after) < 5
