"""How much of a slowdown each hindrance accounts for, from scripted readings of the kernel."""

import pytest

from otel_llm_inference.state.slowdowns.evidence import Evidence, Times

SECOND = 10**9
TENTH = SECOND // 10
CALM = Times(**dict.fromkeys(Times._fields, 0))


def evidence_of(readings):
    """One reading every tenth of a second."""
    evidence = Evidence(1)
    for at, times in enumerate(readings):
        evidence.add(at * TENTH, times, (0,))
    return evidence


def test_a_stop_counts_for_as_long_as_it_lasted():
    evidence = evidence_of([CALM._replace(is_stopped=20 <= at < 28) for at in range(50)])
    assert evidence.during(SECOND, 4 * SECOND).stopped == 8 * TENTH


@pytest.mark.parametrize(("stopped", "is_held_back"), [(range(22, 30), True), ([28], False), (range(8, 19), False)])
def test_only_a_process_that_is_mostly_off_its_core_now_is_held_back(stopped, is_held_back):
    evidence = evidence_of([CALM._replace(is_stopped=at in stopped) for at in range(31)])
    assert evidence.is_held_back(3 * SECOND) == is_held_back


@pytest.mark.parametrize(("was_slow", "throttled"), [(True, SECOND), (False, 0)])
def test_throttling_is_usual_only_where_it_slowed_nothing(was_slow, throttled):
    evidence = evidence_of([CALM._replace(throttled=max(0, at - 20) * TENTH // 2) for at in range(90)])
    if was_slow:
        evidence.slow_times.append((2 * SECOND, 6 * SECOND))
    assert evidence.during(6 * SECOND, 8 * SECOND).throttled == throttled


def test_a_profilers_short_stops_count_although_no_reading_fell_in_one():
    evidence = evidence_of([CALM] * 50)
    evidence.glances.extend((at * TENTH, share) for at, share in ((12, 0.25), (14, 0.75), (45, 0.9)))
    assert evidence.during(SECOND, 3 * SECOND).stopped == SECOND


def test_only_the_waits_of_healthy_launches_show_where_it_waits():
    evidence, waiting, working = Evidence(1), ("lora.py", 4, "prepare"), ("app.py", 9, "sort_all")
    evidence.stacks.extend([(15, (waiting,)), (25, (working,)), (35, (working,))])
    evidence.slow_times.append((30, 40))
    assert all(evidence.learn_waits([(10, 20), (30, 40)]) for _ in range(2))
    assert evidence.wait_lines == {waiting: 1}
